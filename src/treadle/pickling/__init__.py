"""Pickles and deep copies. For each constructor `x` in `treadle.pickles`, `save_x` gives the fields of `load_x`."""
