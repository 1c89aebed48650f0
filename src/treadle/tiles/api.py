"""What Python code, rather than a kernel, uses of tiles: their annotations, and `launch_tiled`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Literal, get_args, get_origin

from treadle.runtime.api.launching import launch
from treadle.runtime.kernels.blocks import checked_block_dim
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.memory.layout import as_extents
from treadle.tiles import constructors, stacks
from treadle.tiles.core import TileType, tile_type
from treadle.tiles.stacks import StackType, stack_type
from treadle.types.arrays import MAX_DIMENSIONS
from treadle.types.generics import as_type


def _size(annotation: Any) -> Any:
    size = get_args(annotation)[0] if get_origin(annotation) is Literal else annotation
    if size is Any or size is int:
        return Any
    if isinstance(size, bool) or not hasattr(size, "__index__") or operator.index(size) < 1:
        raise TypeError(f"a size of a tile must be an integer above 0, not {size!r}")
    return operator.index(size)


class _Tile:
    """In a kernel this is the builtin. In Python, `tile[float, 8, 4]` and `tile(float, (8, 4))` are annotations."""

    __name__ = "tile"

    def __call__(self, dtype: Any = Any, shape: Any = Any, storage: str = "register", **named: Any) -> Any:
        if shape is Any or Ellipsis in get_args(shape):
            return tile_type(as_type(dtype), Any)
        sizes = get_args(shape) if get_origin(shape) is tuple else shape if isinstance(shape, Sequence) else [shape]
        if not 1 <= len(sizes) <= MAX_DIMENSIONS:
            raise TypeError(f"a tile has 1 to {MAX_DIMENSIONS} dimensions, not {len(sizes)}")
        return tile_type(as_type(dtype), tuple(map(_size, sizes)))

    def __getitem__(self, key: Any) -> TileType:
        if key == ():
            raise TypeError("the annotation of a tile needs the type of its elements")
        dtype, *sizes = key if isinstance(key, tuple) else (key,)
        return self(dtype, sizes[0] if len(sizes) == 1 else sizes or Any)  # type: ignore[no-any-return]


class _TileStack:
    """In a kernel this is the builtin. In Python, `tile_stack[int, 64]` and `tile_stack(64, int)` are annotations."""

    __name__ = "tile_stack"

    def __call__(self, capacity: Any = Any, dtype: Any = Any) -> Any:
        return stack_type(as_type(dtype), _size(capacity))

    def __getitem__(self, key: Any) -> StackType:
        dtype, capacity = key if isinstance(key, tuple) else (key, Any)
        return self(capacity, dtype)  # type: ignore[no-any-return]


tile, tile_stack = _Tile(), _TileStack()
tile.__doc__, tile_stack.__doc__ = constructors.tile.__doc__, stacks.tile_stack.__doc__


def launch_tiled(
    kernel: Kernel, dim: int | Sequence[int], *args: Any, block_dim: int | None = None, **named: Any
) -> Any:
    """Run a kernel on a grid of `dim` blocks, each of `block_dim` threads. The other arguments are those of `launch`.

    `tid()` gives the index of the block, and if it is asked for one more, that of the thread within the block.
    """
    if block_dim is None:
        raise RuntimeError("`launch_tiled` needs `block_dim`, the number of threads in a block")
    extents = as_extents(dim, "dim")
    size = checked_block_dim(block_dim)
    if len(extents) >= MAX_DIMENSIONS:
        raise RuntimeError(f"a grid of blocks has at most {MAX_DIMENSIONS - 1} dimensions, not {len(extents)}")
    named["block_dim"] = size
    return launch(kernel, (*extents, size), *args, **named)
