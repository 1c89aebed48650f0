"""The intermediate representation: typed SSA over scalars, with structured regions. Start with `core`, then `ops`."""
