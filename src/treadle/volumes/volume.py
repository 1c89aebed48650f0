"""Sparse grids of voxels."""

from __future__ import annotations

import operator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle.runtime.api import creation
from treadle.runtime.api.array import array as Array
from treadle.runtime.api.handles import Identified
from treadle.runtime.api.launching import launch
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import stack
from treadle.runtime.devices.device import Device, DeviceLike, get_device
from treadle.types.generics import as_type
from treadle.types.named import mat33, mat33d, vec3, vec3d
from treadle.types.scalars import float32, int32, uint8
from treadle.volumes import arguments, decoding, encoding, files, records, storage
from treadle.volumes.checksums import verify_checksum
from treadle.volumes.decoding import Bytes, Grid, Map
from treadle.volumes.layouts import GRID, GRID_TYPES, NO_CHECKSUM, ON_INDEX
from treadle.volumes.search import list_tiles, list_voxels
from treadle.volumes.storage import Status
from treadle.volumes.trees import LEAF_BITS, LEAF_SIZE, Counts, VolumeError, build_tree, tree_of_box, tree_of_dense

ORIGIN = (0.0, 0.0, 0.0)


class Volume(Identified):
    """A sparse grid, which kernels read and write by the volume's `id`. Its voxels come in tiles of 8 by 8 by 8.

    Make one with `allocate`, `allocate_by_tiles`, `allocate_by_voxels`, `load_from_numpy` or `load_from_nvdb`. The
    constructor takes the bytes of NanoVDB grids, as `array()` gives them, and copies them whatever `copy` says.
    """

    CLOSEST, LINEAR = records.CLOSEST, records.LINEAR
    REBUILD_SUCCESS = 0
    REBUILD_LEAF_CAPACITY_EXCEEDED = Status.LEAF_CAPACITY_EXCEEDED.value
    REBUILD_LOWER_CAPACITY_EXCEEDED = Status.LOWER_CAPACITY_EXCEEDED.value
    REBUILD_UPPER_CAPACITY_EXCEEDED = Status.UPPER_CAPACITY_EXCEEDED.value
    REBUILD_VOXEL_CAPACITY_EXCEEDED = Status.VOXEL_CAPACITY_EXCEEDED.value
    REBUILD_INVALID_INPUT = Status.INVALID_INPUT.value

    ActiveStats = Counts

    class GridInfo(NamedTuple):
        name: str
        size_in_bytes: int
        grid_index: int
        grid_count: int
        type_str: str
        translation: Any
        transform_matrix: Any

    class FeatureArrayInfo(NamedTuple):
        name: str
        ptr: int
        value_size: int
        value_count: int
        type_str: str

    class RebuildInfo(NamedTuple):
        kind: str | None
        max_voxel_count: int
        max_leaf_node_count: int
        max_lower_node_count: int
        max_upper_node_count: int

    _pickled_as_ = "volume"

    def __init__(self, data: Array[Any], copy: bool = True) -> None:
        if not isinstance(data, Array) or data.dtype._size_ != 1:
            raise VolumeError("`data` must be an array of bytes: to read a file, use `Volume.load_from_nvdb`")
        self._load(decoding.split_grids(data.numpy(copy=True).reshape(-1).view(np.uint8)), data.device)

    def _load(self, grids: list[Bytes], device: Device, capacity: Counts | None = None) -> Volume:
        name = decoding.name_in(decoding.header_of(grids[0]))
        features = decoding.features_of(grids[0])
        self._set_up(decoding.decode(grids[0]), device, capacity)
        self._name, self._features = name, features
        self._grids: list[Bytes] = [] if capacity else grids
        return self

    def _set_up(self, grid: Grid, device: Device, capacity: Counts | None = None) -> Volume:
        self.device = device
        self._code, self._map, self._constants = grid.code, grid.map, grid.constants
        self._capacity = capacity
        self._room = capacity or Counts(*grid.tree.counts.tolist())
        # What only a volume that was loaded has. Its grids are kept, so that a save loses nothing that they hold.
        self._name, self._features, self._grids = "", [], []
        self._feature_arrays: dict[int, Array[Any]] = {}
        self._next: Volume | None = None
        if capacity:
            self._tables = storage.reserved_tables(capacity, GRID_TYPES[grid.code].has_words, device)
            storage.write_tree(self._tables, grid.tree)
        else:
            self._tables = storage.tables_of(grid.tree, device)
        values: Array[Any] | None = None
        constants: Array[Any] | None = None
        if self.dtype:
            constants = Array(grid.constants, self.dtype, device=device)
            if grid.values is None or capacity:
                values = creation.full(self._room.voxel_count, self._background(), self.dtype, device)
            else:
                rows = grid.values.reshape(-1, *grid.constants.shape[1:])
                values = Array(rows, self.dtype, len(rows), device=device)
        searched = [] if constants is None else [constants]
        spaces = {name: kind(part) for name, kind, part in zip(Map._fields, (mat33d, mat33d, vec3d), grid.map)}
        fields = {"code": grid.code, "tables": self._tables, "values": values, "constants": constants}
        self._take_id(records.VOLUME, records.record_type(self.dtype or float32), device, searched, **fields, **spaces)
        return self

    def _background(self) -> Any:
        return self.dtype(self._constants[0].tolist())

    # Allocation

    @classmethod
    def allocate(
        cls,
        min: Any,
        max: Any,
        voxel_size: Any,
        bg_value: Any = 0.0,
        translation: Any = ORIGIN,
        points_in_world_space: bool = False,
        device: DeviceLike = None,
    ) -> Volume:
        """Make a volume of the tiles that meet the box from the voxel `min` to the voxel `max`.

        The type of `bg_value` is the volume's: `float32`, `float64`, `int32`, `uint32`, `int64`, or three or four
        floats. With None it is an *index grid*, which only numbers its voxels.
        """
        map = arguments.map_from(voxel_size, translation)
        box = np.stack([arguments.numbers("min", min, (3,)), arguments.numbers("max", max, (3,))])
        box = box if points_in_world_space else box.clip(-(2**32), 2**32).astype(np.int64)
        corners = arguments.closest_voxels(box, map)
        if corners is None or (corners[0] > corners[1]).any():
            raise VolumeError(f"the box from {min} to {max} is empty, or lies over 2**31 voxels from the origin")
        first, last = corners >> LEAF_BITS
        code, constants = arguments.background_from(bg_value)
        grid = Grid(code, map, tree_of_box(first, last - first + 1), constants)
        return cls.__new__(cls)._set_up(grid, get_device(device))

    @classmethod
    def allocate_by_tiles(
        cls,
        tile_points: Array[Any],
        voxel_size: Any = None,
        bg_value: Any = 0.0,
        translation: Any = ORIGIN,
        device: DeviceLike = None,
        transform: Any = None,
        rebuildable: bool = False,
        max_tiles: int | None = None,
        max_lower_nodes: int | None = None,
        max_upper_nodes: int | None = None,
        status: Array[Any] | None = None,
        point_mask: Array[Any] | None = None,
    ) -> Volume:
        """Make a volume of the tiles that hold some points: integers in index space, or floats in world space.

        A point of index space is `transform @ uvw + translation` in world space. With `rebuildable` or any `max_`, the
        volume has room for `rebuild`, which says what the last two arguments mean.
        """
        map = arguments.map_from(voxel_size, translation, transform)
        limits = max_tiles, max_lower_nodes, max_upper_nodes
        code, constants = arguments.background_from(bg_value)
        return cls._around(tile_points, point_mask, status, code, map, constants, rebuildable, limits, device)

    @classmethod
    def allocate_by_voxels(
        cls,
        voxel_points: Array[Any],
        voxel_size: Any = None,
        translation: Any = ORIGIN,
        device: DeviceLike = None,
        transform: Any = None,
        rebuildable: bool = False,
        max_active_voxels: int | None = None,
        max_leaf_nodes: int | None = None,
        max_lower_nodes: int | None = None,
        max_upper_nodes: int | None = None,
        status: Array[Any] | None = None,
        point_mask: Array[Any] | None = None,
    ) -> Volume:
        """Make an index grid of only the voxels closest to some points. It is otherwise like `allocate_by_tiles`."""
        map = arguments.map_from(voxel_size, translation, transform)
        _, constants = arguments.background_from(None)
        limits = max_active_voxels, max_leaf_nodes, max_lower_nodes, max_upper_nodes
        return cls._around(voxel_points, point_mask, status, ON_INDEX, map, constants, rebuildable, limits, device)

    @classmethod
    def _around(
        cls,
        points: Array[Any],
        mask: Array[Any] | None,
        status: Array[Any] | None,
        code: int,
        map: Map,
        constants: Any,
        is_rebuildable: bool,
        limits: tuple[int | None, ...],
        device: DeviceLike,
    ) -> Volume:
        arguments.check_points(points, mask, status)
        fills_leaves = code != ON_INDEX
        volume = cls.__new__(cls)
        if is_rebuildable or any(limit is not None for limit in limits):
            capacity = arguments.capacity_from(len(points), fills_leaves, *limits)
            empty = build_tree(np.zeros((0, 3), np.int32), fills_leaves)
            volume._set_up(Grid(code, map, empty, constants), get_device(device), capacity)
            storage.rebuild_tables(volume._tables, points, mask, status, map, capacity)
            return volume
        if stack.top.is_deferred:
            raise VolumeError("in a graph or under `jit`, a volume's size cannot follow its points: give it a capacity")
        tree, failures = storage.tree_around(points, mask, map, fills_leaves, None)
        if status is None:
            storage.check_status(failures)
        else:
            status.fill_(failures.value)
        return volume._set_up(Grid(code, map, tree, constants), get_device(device))

    def rebuild(
        self, points: Array[Any], status: Array[Any] | None = None, point_mask: Array[Any] | None = None
    ) -> Array[Any] | None:
        """Give the volume the tiles or voxels of other points, all with the background value. Return `status`.

        Points whose `point_mask` is zero are left out. If the rest do not fit, the volume is left empty, and the one
        `uint32` of `status` gets the `REBUILD_` flags that say why. Without a `status`, that is an error.
        """
        if self._capacity is None:
            raise VolumeError("only a volume that was allocated with `rebuildable=True` can be rebuilt")
        arguments.check_points(points, point_mask, status)
        storage.rebuild_tables(self._tables, points, point_mask, status, self._map, self._capacity)
        if (values := self.values) is not None:
            values.fill_(self._background())
        return status

    @classmethod
    def load_from_numpy(
        cls,
        ndarray: Any,
        min_world: Any = ORIGIN,
        voxel_size: Any = 1.0,
        bg_value: Any = 0.0,
        device: DeviceLike = None,
    ) -> Volume:
        """Make a volume whose voxel `(i, j, k)` is `ndarray[i, j, k]`, and whose first voxel lies at `min_world`.

        It holds `vec3` if there is a fourth axis of three, `int32` if `bg_value` is an `int`, and otherwise `float32`.
        """
        if isinstance(ndarray, Array) and (ndarray.requires_grad or stack.top is not EXECUTOR):
            raise VolumeError(
                "no gradient passes through `load_from_numpy`, and no graph repeats it: give it `ndarray.numpy()`, "
                "or fill the volume with `volume_store`"
            )
        map, dense = arguments.map_from(voxel_size, min_world), np.asarray(ndarray)
        if dense.ndim < 3 or dense.shape[3:] not in ((), (3,)) or dense.dtype.kind not in "biuf":
            raise VolumeError(f"a volume needs numbers of the shape (x, y, z) or (x, y, z, 3), not {dense.shape}")
        if dense.ndim == 4 or not isinstance(bg_value, int):
            bg_value = np.asarray(bg_value)
            if bg_value.shape not in ((), dense.shape[3:]) or bg_value.dtype.kind not in "iuf":
                raise VolumeError(f"the `bg_value` {bg_value} does not suit voxels of the shape {dense.shape[3:]}")
            bg_value = np.broadcast_to(bg_value.astype(np.float32), dense.shape[3:])
        code, constants = arguments.background_from(bg_value)
        tree, values = tree_of_dense(dense, constants[0])
        return cls.__new__(cls)._set_up(Grid(code, map, tree, constants, values), get_device(device))

    # Contents

    @property
    def dtype(self) -> Any:
        """The type of the values, or None for an index grid."""
        return GRID_TYPES[self._code].dtype

    @property
    def is_index(self) -> bool:
        """Whether the volume only numbers its voxels."""
        return self.dtype is None

    @property
    def is_rebuildable(self) -> bool:
        """Whether it has a capacity for `rebuild`."""
        return self._capacity is not None

    @property
    def values(self) -> Array[Any] | None:
        """The value of each of `get_voxels()`, or None for an index grid. Kernels read and write this very array.

        Set its `requires_grad` for gradients by value, or assign another array of the same type and size.
        """
        return None if self.is_index else self._handle.record.content.values

    @values.setter
    def values(self, values: Array[Any]) -> None:
        if self.is_index:
            raise VolumeError("an index grid has no values: give an array to `volume_sample_index`")
        count = self._room.voxel_count
        if not isinstance(values, Array) or (values.dtype, values.shape) != (self.dtype, (count,)):
            raise VolumeError(f"`values` must be an array of {count} {self.dtype.__name__}, not {values!r}")
        if values.device != self.device:
            raise VolumeError(f"`values` must be on the volume's device, {self.device}, not on {values.device}")
        self._handle.publish(values=values)

    def get_tile_count(self) -> int:
        """Return the number of tiles, or the room for them if the volume can be rebuilt."""
        return self._room.leaf_node_count

    def get_voxel_count(self) -> int:
        """Return the number of voxels that have an index, or the room for them if the volume can be rebuilt."""
        return self._room.voxel_count

    def get_active_stats(self) -> Counts:
        """Return the numbers of voxels and nodes that there are now."""
        return Counts(*self._tables.counts.list()) if self._capacity else self._room

    def get_rebuild_info(self) -> RebuildInfo:
        """Return whether `rebuild` takes `"tiles"` or `"voxels"`, and the capacity."""
        if self._capacity is None:
            return self.RebuildInfo(None, 0, 0, 0, 0)
        return self.RebuildInfo("voxels" if self._code == ON_INDEX else "tiles", *self._capacity)

    def get_tiles(self, out: Array[Any] | None = None) -> Array[Any]:
        """Return the first voxel of each tile, as rows of three `int32`."""
        return self._listed(list_tiles, self.get_tile_count(), self.get_tile_count(), out)

    def get_voxels(self, out: Array[Any] | None = None) -> Array[Any]:
        """Return the voxel that has each index, as rows of three `int32`."""
        return self._listed(list_voxels, (self.get_tile_count(), LEAF_SIZE), self.get_voxel_count(), out)

    def _listed(self, kernel: Any, dim: Any, count: int, out: Array[Any] | None) -> Array[Any]:
        out = creation.zeros((count, 3), int32, self.device) if out is None else out
        launch(kernel, dim, [self._tables], [arguments.coordinate_rows(out, count, self.device)], device=self.device)
        return out

    def get_voxel_size(self) -> tuple[float, ...]:
        """Return the diagonal of a voxel in world space, or the size that the volume's file gives."""
        size = decoding.header_of(self._grids[0])["voxel_size"] if self._grids else self._map.matrix.sum(1)
        return tuple(size.tolist())

    def get_grid_info(self) -> GridInfo:
        """Return the grid's name, its size and place in a file, its type and its transform."""
        place = encoding.offsets_for(self._code, self._room)[-1], 0, 1
        if self._grids:
            header = decoding.header_of(self._grids[0])
            place = int(header["size"]), int(header["index"]), int(header["grid_count"])
        spaces = vec3(self._map.translation), mat33(self._map.matrix)
        return self.GridInfo(self._name, *place, GRID_TYPES[self._code].name, *spaces)

    def get_feature_array_count(self) -> int:
        """Return the number of arrays that were stored beside the grid."""
        return len(self._features)

    def get_feature_array_info(self, feature_index: int) -> FeatureArrayInfo:
        """Describe an array that was stored beside the grid."""
        content = self.feature_array(feature_index, uint8)
        name, code, size, _ = self._features[feature_index]
        type_str = GRID_TYPES[code].name if code in GRID_TYPES else "?"
        return self.FeatureArrayInfo(name, content.ptr, size, content.size // max(size, 1), type_str)

    def feature_array(self, feature_index: int, dtype: Any = None) -> Array[Any]:
        """Return an array that was stored beside the grid: as `dtype`, as its own type, or else as bytes."""
        if not 0 <= operator.index(feature_index) < len(self._features):
            raise VolumeError(f"the volume has {len(self._features)} feature arrays, and none at {feature_index}")
        _, code, _, place = self._features[feature_index]
        if feature_index not in self._feature_arrays:
            self._feature_arrays[feature_index] = Array(self._grids[0][place], uint8, device=self.device)
        content = self._feature_arrays[feature_index]
        dtype = as_type(dtype or (code in GRID_TYPES and GRID_TYPES[code].dtype) or uint8)
        return content._view((content.size // dtype._size_,), None, dtype=dtype)

    # NanoVDB

    @classmethod
    def load_from_nvdb(
        cls, file_or_buffer: Any, device: DeviceLike = None, max_bytes: int = files.MAX_BYTES, verify: bool = True
    ) -> Volume:
        """Read the first grid of a `.nvdb` file, from a path, a binary file or bytes.

        A file that is damaged, or whose grids take more than `max_bytes` once decompressed, raises `ValueError`.
        `verify=False` ignores the checksums.
        """
        grids = files.read_grids(file_or_buffer, max_bytes)
        for grid in grids if verify else ():
            verify_checksum(grid)
        return cls.__new__(cls)._load(grids, get_device(device))

    @classmethod
    def load_from_address(cls, grid_ptr: int, buffer_size: int = 0, device: DeviceLike = None) -> Volume:
        """Copy the NanoVDB grids at an address: one, or those within `buffer_size` bytes."""
        if not grid_ptr:
            raise VolumeError("the address of a grid cannot be null")
        if not buffer_size:
            start: Array[Any] = Array(ptr=grid_ptr, dtype=uint8, shape=GRID.itemsize, device=device)
            buffer_size = int(decoding.header_of(start.numpy(copy=True))["size"])
        return cls(Array(ptr=grid_ptr, dtype=uint8, shape=buffer_size, device=device))

    def load_next_grid(self) -> Volume | None:
        """Return the volume of the grid that followed this one in its file, or None."""
        if self._next is None and self._grids[1:]:
            self._next = type(self).__new__(type(self))._load(self._grids[1:], self.device)
        return self._next

    def array(self) -> Array[Any]:
        """Return a copy of this volume and of those that follow it, as the bytes of NanoVDB grids."""
        return Array(np.concatenate(self._present_grids()), uint8, device=self.device)

    def save_to_nvdb(self, path: Any, codec: str = "none") -> None:
        """Write this volume and those that follow it to a file. The codec is `"none"`, `"zip"` or `"blosc"`."""
        parts = files.file_parts(encoding.numbered(self._present_grids()), codec)
        with Path(path).open("wb") as file:
            file.writelines(parts)

    def _present_grids(self, has_own_values: bool = True) -> list[Bytes]:
        if self._grids:
            own = self._grids[0].copy() if self._feature_arrays else self._grids[0]
            for index, content in self._feature_arrays.items():
                own[self._features[index].place] = content._values()
            if self._feature_arrays and not np.array_equal(own, self._grids[0]):
                decoding.header_of(own)["checksum"] = NO_CHECKSUM
        else:
            own = encoding.encode(Grid(self._code, self._map, storage.tree_in(self._tables), self._constants))
        if has_own_values and (values := self.values) is not None:
            own = encoding.with_values(own, values._values())
        return [own, *(self._next._present_grids() if self._next else self._grids[1:])]
