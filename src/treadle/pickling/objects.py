"""Optimisers, geometry and functions of tensors. Trees are built again, so that a pickle does not fix their layout."""

from __future__ import annotations

from typing import Any

from treadle import functions, optim, pickles
from treadle.geometry.bvh import Bvh
from treadle.geometry.hash_grid import HashGrid
from treadle.geometry.mesh import Mesh
from treadle.interop import torch_function
from treadle.pickles import Reduced, call
from treadle.pickling.code import by_name
from treadle.pickling.common import attributes_of, subclass_of
from treadle.pickling.values import encoded, load_dtype
from treadle.sparse import bsr_matrix_t

_OWN = ("device", "groups", "_handle", "_original")
_OF_MESH = (*_OWN, "_indices", "_tree", "_fitter")
_OF_BVH = (*_OWN, "_tree", "_leaves", "_steps", "lowers", "uppers")
_OF_GRID = (*_OWN, "dtype", "_dims", "_storage")
_BUILT_GRID = ("cells_per_unit", "order", "cells", "starts", "shift", "groups")
_TORCH_OPTIONS = ("num_outputs", "in_out_argnames", "launch_dims", "output_dims", "block_dim")


def save_optimiser(optimiser: Any) -> Reduced:
    cls = type(optimiser)
    return *call(pickles.optimiser, cls.__name__ if cls in (optim.Adam, optim.SGD) else cls), optimiser.__getstate__()


def load_optimiser(cls: Any) -> Any:
    return object.__new__(getattr(optim, cls) if isinstance(cls, str) else cls)


def save_bsr_matrix(matrix: Any) -> Reduced:
    return call(pickles.bsr_matrix, encoded(matrix._fields_["values"].type.dtype), dict(vars(matrix)))


def load_bsr_matrix(block_type: Any, fields: dict[str, Any]) -> Any:
    return bsr_matrix_t(load_dtype(block_type))(**fields)


def _initialised(base: Any, cls: type | None, *args: Any, **named: Any) -> Any:
    made: Any = object.__new__(cls or base)
    base.__init__(made, *args, **named)
    return made


def save_mesh(mesh: Mesh) -> Reduced:
    fields = mesh.points, mesh.indices, mesh.velocities, mesh._fitter.moments is not None, mesh.groups
    return *call(pickles.mesh, subclass_of(mesh, Mesh), *fields), attributes_of(mesh, _OF_MESH)


def load_mesh(cls: type | None, points: Any, indices: Any, velocities: Any, has_winding: bool, groups: Any) -> Any:
    return _initialised(Mesh, cls, points, indices, velocities, has_winding, groups=groups)


def save_bvh(bvh: Bvh) -> Reduced:
    return *call(pickles.bvh, subclass_of(bvh, Bvh), bvh.lowers, bvh.uppers, bvh.groups), attributes_of(bvh, _OF_BVH)


def load_bvh(cls: type | None, lowers: Any, uppers: Any, groups: Any) -> Any:
    return _initialised(Bvh, cls, lowers, uppers, groups=groups)


def save_hash_grid(grid: HashGrid) -> Reduced:
    """A grid does not keep its points, and so cannot be built again."""
    built = {name: getattr(grid._handle.record.content, name) for name in _BUILT_GRID}
    fields = tuple(grid._dims), grid.device, encoded(grid.dtype), built
    return *call(pickles.hash_grid, subclass_of(grid, HashGrid), *fields), attributes_of(grid, _OF_GRID)


def load_hash_grid(cls: type | None, dims: tuple[int, ...], device: Any, dtype: Any, built: dict[str, Any]) -> Any:
    grid = _initialised(HashGrid, cls, *dims, device, load_dtype(dtype))
    grid._handle.publish(**built)
    return grid


def save_transformed(function: Any) -> Reduced:
    return by_name(function, function) or call(
        pickles.transformed, function.transform, function.function, function.options()
    )


def load_transformed(transform: str, function: Any, options: tuple[Any, ...]) -> Any:
    return getattr(functions, transform)(function, *options)


def save_torch_function(function: Any) -> Reduced:
    target, *options = function.arguments
    is_decorated = hasattr(target, "__code__") and by_name(function, target)
    return is_decorated or call(pickles.torch_function, target, dict(zip(_TORCH_OPTIONS, options, strict=True)))


def load_torch_function(target: Any, options: dict[str, Any]) -> Any:
    return torch_function(target, **options)
