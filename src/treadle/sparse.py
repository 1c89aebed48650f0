"""Importing this says that Treadle has no counterpart of `warp.sparse`."""

raise ImportError("`sparse` is not available: sparse matrices are not supported by Treadle")
