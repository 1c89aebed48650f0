"""The sparse Hessian of an energy. `treadle.hessians` does the work."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.hessians.addresses import Unknowns
from treadle.hessians.assembly import Term
from treadle.hessians.calls import Run, checked_unknowns, effects_of
from treadle.hessians.evaluation import Evaluation
from treadle.runtime.api.creation import empty
from treadle.runtime.api.transfers import clone, copy
from treadle.runtime.commands.command import Custom
from treadle.runtime.commands.handlers import stack, submit
from treadle.sparse.matrix import BsrMatrix, checked_size, new_matrix
from treadle.types.scalars import int32

BLOCKS_IN_A_ROW = 64
LEAST_ROOM = 2**14


def hessian(energy: Callable[[Any], Any], x: Any, project: bool = False, nnz: int | None = None) -> BsrMatrix[Any]:
    """Return the second derivatives of `energy(x)`, an array of one float, with a row of blocks for each element.

    With `project`, the part of each thread, or of each term of a sum in a loop, is made positive semi-definite. Under
    `jit` or in a graph the matrix has room for `nnz` blocks, by default 64 for each row. It has no derivative itself.
    """
    unknowns = Unknowns(checked_unknowns(energy, x))
    size, device = unknowns.x.size, unknowns.device
    result = new_matrix(size, size, unknowns.block_type, device)
    is_deferred = stack.top.is_deferred
    if is_deferred:
        room = max(BLOCKS_IN_A_ROW * size, LEAST_ROOM) if nnz is None else checked_size("nnz", nnz)
        result.nnz = min(room, size * size)
        result.columns, result.values = empty(result.nnz, int32, device), empty(result.nnz, result.dtype, device)
    arrays = result.offsets, result.columns, result.values

    def work(run: Run) -> None:
        term = Evaluation(run, unknowns).hessian(project)
        if is_deferred:
            _copy_into(term, *arrays)
        else:
            result.offsets, result.columns = clone(term.pattern.offsets), clone(term.pattern.columns)
            result.values, result.nnz = term.values, len(term.values)

    function, reads, writes = effects_of(work, lambda: energy(x))
    submit(
        Custom("`hessian`", function, [unknowns.x, *reads], [result.offsets, result.columns, result.values, *writes])
    )
    return result


def _copy_into(term: Term, offsets: Any, columns: Any, values: Any) -> None:
    if (count := len(term.values)) > len(values):
        raise RuntimeError(
            f"this Hessian has {count:,} blocks, but under `jit` or in a graph there is room for {len(values):,}: "
            "give `hessian` a larger `nnz`"
        )
    values[count:].zero_()
    copy(offsets, term.pattern.offsets)
    copy(columns[:count], term.pattern.columns)
    copy(values[:count], term.values)
