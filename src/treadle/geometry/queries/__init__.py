"""The builtins that query geometry, in the kernel language. Start with `traversal`.

A search reads memory through `peek`, which has no gradient, and yields only indices. What a query returns is then
computed once more from the mesh's own arrays, and that alone is differentiated.
"""
