"""The kernels that build geometry. None depends on the order of its threads, so they run on every device."""
