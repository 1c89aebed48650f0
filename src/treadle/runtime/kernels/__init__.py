"""Kernels, from their definition to the plans of their launches. Start with `kernel`, then `compiled` and `plans`."""
