"""Work that is captured once and replayed. Start with `graph`."""
