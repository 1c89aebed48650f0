"""The kernels of the sorts. Each module is launched by its namesake in `utils`."""
