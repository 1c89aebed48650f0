"""What the methods of a field do to all its elements, where that must be kernel code."""

from treadle.taichi.forms import grouped
from treadle.taichi.kernels import func, kernel
from treadle.taichi.types import template


@func
def fill(target: template, value: template) -> None:
    for index in grouped(target):
        target[index] = value  # type: ignore[index]


@kernel
def copy(source: template, target: template) -> None:
    for index in grouped(target):
        target[index] = source[index]  # type: ignore[index]
