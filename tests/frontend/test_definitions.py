"""What a kernel takes from around it, and when: constants, `static`, factories, generics and modules."""

import ast
import enum
import types
from typing import Any

import numpy as np
import pytest

import treadle as wp


class Colour(enum.IntFlag):
    RED = 1
    BLUE = 4


def test_enums_are_integers(results):
    def compute(out: wp.array[int], colour: Colour):
        out[0], out[1] = colour | Colour.RED, Colour.BLUE.value

    assert results(compute, 2, Colour.BLUE, dtype=int) == [5, 4]


def test_static_is_evaluated_once_in_order_where_the_kernel_is_defined(results):
    numbers, early = iter(range(1, 10)), wp.static

    @wp.kernel
    def compute(out: wp.array[int]):
        out[0] = 10 * (1 + early(next(numbers)))
        out[1] = wp.static(100 * wp.static(next(numbers)))

    assert next(numbers) == 3
    assert results(compute, 2, dtype=int) == [20, 200]


def test_static_unrolls_a_loop_and_skips_a_branch(results):
    functions = [wp.sqrt, wp.neg]

    def compute(out: wp.array[float]):
        for k in range(wp.static(len(functions))):
            out[k] = wp.static(functions[k])(4.0)
        for k in range(0, 7, 3):
            out[2] += float(k)
        if wp.static(k != 6):
            missing()  # noqa: F821

    assert results(compute, 3) == [2, -4, 9]


def test_static_refuses_what_is_known_only_at_run_time(refused):
    def compute(n: int):
        wp.static(n + 1)  # here

    refused(compute, "`n` must be known at compile time", 1)


def test_a_unique_kernel_is_used_again_only_while_it_means_the_same(results):
    settings = types.SimpleNamespace(offset=0.0)

    def make(factor):
        @wp.func
        def scaled(x: float):
            return x * factor + settings.offset

        @wp.kernel(module="unique")
        def compute(out: wp.array[float]):
            out[0] = scaled(2.0)

        return compute

    first = make(3.0)
    assert make(3.0) is first
    assert results(make(4.0), 1) == [8]
    settings.offset = 1.0
    assert results(first, 1) == results(make(3.0), 1) == [7]
    settings.offset = 0.0
    assert results(make(3.0), 1) == [6]


def test_a_constant_is_read_again_after_its_module_is_marked(results):
    @wp.kernel(module=wp.Module("marked"))
    def compute(out: wp.array[float]):
        out[0] = value

    value = 1.0
    assert results(compute, 1) == [1]
    value = 2.0
    assert results(compute, 1) == [1]
    compute.module.mark_modified()
    assert results(compute, 1) == [2]


def test_assertions_are_checked_in_debug_mode():
    @wp.kernel(module=wp.Module("checked"))
    def check(n: int):
        assert n > 0, "{value} is {not} positive"

    saved = dict(wp.get_module_options(check.module))
    wp.set_module_options({"mode": "debug"}, check.module)
    wp.launch(check, 1, [1])
    with pytest.raises(AssertionError, match=r"\{value} is \{not} positive"):
        wp.launch(check, 1, [0])
    wp.set_module_options(saved, check.module)
    wp.launch(check, 1, [0])


def test_an_overload_converts_its_arguments(results):
    @wp.kernel
    def fill(out: wp.array[Any], value: Any):
        out[0] = value

    @wp.overload
    def fill(out: wp.array[int], value: int): ...  # noqa: F811

    precise = wp.overload(fill, {"out": wp.array[wp.float64], "value": wp.float64})
    assert results(precise, 1, 0.1, dtype=wp.float64) == [0.1]
    assert results(fill, 1, 0.1) == [np.float32(0.1)]
    assert len(fill.overloads) == 2
    with pytest.raises(TypeError, match=r"`out: array.*cannot be given the type float32"):
        wp.overload(fill, [float, float])
    with pytest.raises(RuntimeError, match="no parameter `other`"):
        wp.overload(fill, {"other": float})


def test_an_array_of_any_rank_or_none(results):
    def rank(out: wp.array[int], a: wp.array[float, Any], b: wp.array[float] | None):
        out[0] = a.ndim + wp.where(b, 10, 0)

    assert results(rank, 1, wp.zeros((1, 1, 1)), None, dtype=int) == [3]


def test_postponed_annotations_see_the_variables_of_a_factory(results):
    def make(dtype):
        def compute(out: "wp.array[dtype]"):
            out[0] = 0.1

        return wp.kernel(compute)

    assert results(make(wp.float64), 1, dtype=wp.float64) == [0.1]


def test_transformers_rewrite_one_kernel_only(results):
    class Double(ast.NodeTransformer):
        def visit_Constant(self, node):
            return ast.Constant(2 * node.value)

    def compute(out: wp.array[float]):
        out[0] = 1.0

    assert results(wp.Kernel(compute, code_transformers=[Double()]), 1) == [2]
    assert results(compute, 1) == [1]


def test_unknown_names_raise_what_python_code_expects(refused):
    def name():
        missing()  # here  # noqa: F821

    def attribute(v: wp.vec2):
        print(v.z)  # here

    def fabric():
        wp.fabricarray()  # here

    assert isinstance(refused(name, "`missing` is not defined"), KeyError)
    assert isinstance(refused(attribute, "vec2f has no attribute `z`", wp.vec2()), AttributeError)
    refused(fabric, "Fabric arrays are not supported")


def test_static_knows_the_types_of_run_time_values(results):
    def compute(out: wp.array[bool], v: wp.vec3, i: int):
        out[0] = wp.static(isinstance(i, int) and not isinstance(i, float | wp.vec3))
        out[1] = wp.static(type(v) is wp.vec3 and len(v) == 3 and v.dtype == wp.float32)

    assert results(compute, 2, wp.vec3(), 1, dtype=bool) == [True, True]
