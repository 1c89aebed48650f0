"""From a kernel and its arguments to a plan that runs. Start with `launching`."""
