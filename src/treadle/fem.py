"""Importing this says that Treadle has no counterpart of `warp.fem`."""

raise ImportError("`fem` is not available: finite elements are not supported by Treadle")
