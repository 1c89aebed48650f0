"""Sparse Hessians of energies that are written as kernels.

The floats that a thread loads are the *unknowns* of its *element*. Forward mode over reverse mode gives the element's
dense *block*, and the addresses of the loads say where that goes in the matrix.

    isolation ─▶ elements ─▶ programs      from a kernel to the kernels that find addresses and blocks
    evaluation ─▶ launches                 from a call of the energy to the blocks of each launch
    projection, assembly, chain            from blocks to a matrix

Start at `evaluation`.
"""
