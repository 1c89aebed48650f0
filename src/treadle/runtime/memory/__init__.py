"""Allocations, and how arrays lie in them. Start with `regions`, then `buffers`."""
