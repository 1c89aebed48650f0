"""Kernels with tiles. They are compiled for the way in which a launch falls into blocks of threads."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from treadle.frontend.functions import parameter_tree
from treadle.frontend.objects import Tree, leaves
from treadle.ir.core import Block, Program
from treadle.passes.blocks import Blocks, Cut, block_program
from treadle.runtime.kernels.compiled import Compiled
from treadle.runtime.kernels.compiling import remembered
from treadle.runtime.kernels.signatures import ArgumentError
from treadle.runtime.memory.layout import as_extents
from treadle.types.composites import vector
from treadle.types.scalars import int32
from treadle.types.values import describe

DEFAULT_BLOCK_DIM = 256
MAX_BLOCK_DIM = 1024
MAX_BLOCKS = 2**31 - 1

__all__ = ["Blocks", "Cooperative", "checked_block_dim", "for_blocks"]


class Cooperative:
    """Stands in for the `Compiled` of a kernel with tiles."""

    cooperates = True

    def __init__(self, compile_for: Callable[[Blocks], Compiled]) -> None:
        self.compile_for = compile_for
        self._compiled: dict[Blocks, Compiled] = {}

    def compiled(self, blocks: Blocks) -> Compiled:
        def make() -> Compiled:
            made = self.compile_for(blocks)
            made.blocks = blocks
            return made

        return remembered(self._compiled, blocks, make)

    def for_launch(
        self, dim: int | Sequence[int], block_dim: int | None, args: Sequence[Any]
    ) -> tuple[Compiled, tuple[int, ...], Sequence[Any]]:
        """Return what to launch in its place, on how many blocks, and with which arguments."""
        extents, size = as_extents(dim, "dim"), checked_block_dim(DEFAULT_BLOCK_DIM if block_dim is None else block_dim)
        if len(extents) > 1 and extents[-1] == size:
            return self.compiled(Blocks(size, len(extents), Cut.ROWS)), extents[:-1], args
        if extents[-1] % size == 0:
            return (
                self.compiled(Blocks(size, len(extents), Cut.WITHIN_ROWS)),
                (*extents[:-1], extents[-1] // size),
                args,
            )
        count, rest = divmod(math.prod(extents), size)
        if count >= MAX_BLOCKS:
            raise ArgumentError(f"a launch may have {MAX_BLOCKS:,} blocks, but this one has {count:,}")
        blocks = Blocks(size, len(extents), Cut.ACROSS_ROWS, is_ragged=rest > 0)
        return self.compiled(blocks), (count + (rest > 0),), (*args, _extents_type(blocks)(*extents))


def as_launched(blocks: Blocks, counts: tuple[int, ...], args: Sequence[Any]) -> tuple[tuple[int, ...], Sequence[Any]]:
    """The inverse of `for_launch`: the threads and the arguments that the user gave."""
    if blocks.cut is Cut.ACROSS_ROWS:
        return tuple(map(int, args[-1])), args[:-1]
    if blocks.cut is Cut.ROWS:
        return (*counts, blocks.block_dim), args
    return (*counts[:-1], counts[-1] * blocks.block_dim), args


def checked_block_dim(block_dim: Any) -> int:
    if isinstance(block_dim, bool) or not hasattr(block_dim, "__index__"):
        raise TypeError(f"block_dim must be an integer, not {describe(block_dim)}")
    if not 1 <= (size := operator.index(block_dim)) <= MAX_BLOCK_DIM:
        raise ValueError(f"block_dim must lie between 1 and {MAX_BLOCK_DIM}, but is {size}")
    return size


def block_parameters(blocks: Blocks | None) -> dict[str, Tree]:
    """The parameter that follows a kernel's own, if its blocks need the size of the launch."""
    return {"$dim": parameter_tree("dim", _extents_type(blocks))} if blocks and blocks.cut is Cut.ACROSS_ROWS else {}


def for_blocks(program: Program, parameters: dict[str, Tree], blocks: Blocks) -> Program:
    """Return the program of a block, and add the `block_parameters`."""
    parameters |= (added := block_parameters(blocks))
    extents = leaves(tuple(added.values()))
    extended = Block([*program.block.params, *extents], program.block.body)
    return block_program(Program(program.name, extended), blocks, extents)


def _extents_type(blocks: Blocks) -> Any:
    return vector(blocks.ndim, int32)
