"""CUDA devices. Nothing here is imported until a program asks for one. Start with `device`."""
