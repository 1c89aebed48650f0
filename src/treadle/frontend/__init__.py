"""From Python's syntax tree to IR. Start with `functions`, then `statements` and `expressions`."""
