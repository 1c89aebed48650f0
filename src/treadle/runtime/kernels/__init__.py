"""Kernels and functions, from their definition to their machine code. Start with `kernel`, then `compiled`."""
