"""The host code that builds geometry. Each module launches the kernels of its namesake in `geometry.kernels`."""
