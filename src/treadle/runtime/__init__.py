"""Everything between a user's call and the back ends.

Its folders are layers. From the lowest: `memory`, `kernels`, `commands`, `devices`, `transforms` and `api`.
"""
