"""Handlers and transforms of traces: recording, transposing, capturing and forward mode.

Start with `recording`, then `transposition` and `backward`.
"""
