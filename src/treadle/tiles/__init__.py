"""Tiles: arrays of a fixed shape on which the threads of a block work together. `core` says how they are made."""

from treadle.tiles import printing
from treadle.tiles.api import launch_tiled, tile, tile_stack
from treadle.tiles.constructors import (
    block_dim,
    tile_arange,
    tile_empty,
    tile_from_thread,
    tile_full,
    tile_ones,
    tile_randf,
    tile_randi,
    tile_zeros,
    untile,
)
from treadle.tiles.elementwise import tile_astype, tile_axpy, tile_map
from treadle.tiles.fourier import tile_fft, tile_ifft
from treadle.tiles.matmul import tile_matmul
from treadle.tiles.reductions import (
    tile_argmax,
    tile_argmin,
    tile_dot,
    tile_max,
    tile_min,
    tile_reduce,
    tile_scan_exclusive,
    tile_scan_inclusive,
    tile_scan_max_inclusive,
    tile_scan_min_inclusive,
    tile_sort,
    tile_sum,
)
from treadle.tiles.solvers import (
    tile_cholesky,
    tile_cholesky_inplace,
    tile_cholesky_solve,
    tile_cholesky_solve_inplace,
    tile_diag_add,
    tile_lower_solve,
    tile_lower_solve_inplace,
    tile_upper_solve,
    tile_upper_solve_inplace,
)
from treadle.tiles.stacks import tile_stack_clear, tile_stack_count, tile_stack_pop, tile_stack_push
from treadle.tiles.transfers import (
    tile_atomic_add,
    tile_atomic_add_indexed,
    tile_load,
    tile_load_indexed,
    tile_store,
    tile_store_indexed,
)
from treadle.tiles.views import (
    tile_assign,
    tile_broadcast,
    tile_extract,
    tile_reshape,
    tile_scatter_add,
    tile_scatter_masked,
    tile_slice_indexed,
    tile_squeeze,
    tile_transpose,
    tile_view,
)
