"""Operations on whole arrays. All but colouring are launches, which tapes differentiate and graphs capture."""

from collections.abc import Callable
from typing import Any

from treadle.runtime.kernels.closures import as_function
from treadle.runtime.kernels.modules import Module, get_module
from treadle.types.functions import Function
from treadle.utils.casts import array_cast
from treadle.utils.colouring import (
    GraphColoringAlgorithm,
    graph_coloring_assign,
    graph_coloring_balance,
    graph_coloring_get_groups,
)
from treadle.utils.reductions import array_inner, array_sum
from treadle.utils.runs import runlength_encode
from treadle.utils.scans import array_scan
from treadle.utils.sorting import radix_sort_pairs, segmented_sort_pairs

__all__ = [
    "GraphColoringAlgorithm",
    "array_cast",
    "array_inner",
    "array_scan",
    "array_sum",
    "create_warp_function",
    "graph_coloring_assign",
    "graph_coloring_balance",
    "graph_coloring_get_groups",
    "radix_sort_pairs",
    "runlength_encode",
    "segmented_sort_pairs",
]


def create_warp_function(func: Callable[..., Any]) -> tuple[Function, Module]:
    """Return a Python function or a lambda as a function that kernels can call, and the module that it is in."""
    function = as_function(func)
    return function, get_module(function.__module__)
