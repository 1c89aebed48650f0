"""Linear solves and roots, differentiated implicitly. `optim.linear` and `autograd` have the public names.

`implicit` has the derivatives, for any solver. `iterative`, `direct` and `roots` each submit a solve as one command,
and `krylov` and `factorisations` are what those commands run. `captured` lets a GPU run some of them by itself, and
`stopping` has the rules that it shares with `krylov`.
"""
