"""Differentiation, from IR to IR. Start with `reverse`."""
