"""Whatever the analyses conclude about a launch must hold when every access of every thread is listed."""

import itertools
import math
import random
from collections import defaultdict

import numpy as np
import pytest
from ir_text import names, read

from treadle.ir import ops
from treadle.ir.builder import Builder
from treadle.ir.core import NULL, Program, Value, const
from treadle.ir.expr import Expr
from treadle.ir.interpreter import interpret
from treadle.passes.accesses import find_accesses
from treadle.passes.dependences import AliasClass, Pass, Split, analyse_dependences
from treadle.passes.footprints import Footprints, IndexSlice, fill
from treadle.types.scalars import float32, int8, int32, int64, pointer, uint8

LOAD, STORE, ADD = ops.LOAD, ops.STORE, ops.ACCUMULATE


class Launch:
    """A kernel on one array. `accesses(i, j, n)` lists each op with its indices, where `n` is an argument."""

    def __init__(self, accesses, extents, shape, n=3):
        self.extents, self.shape, self.root, self.known = extents, shape, Value(pointer), {Value(int32): n}
        strides = [Value(int64) for _ in shape]
        builder, yields = Builder([self.root, *self.known, *strides]), []
        threads = [Expr(builder, builder.apply(ops.TID, attr=axis)) for axis in range(2)]
        for op, *indices in accesses(*threads, Expr(builder, *self.known)):
            offset = const(int64, 0)
            for index, size, stride in zip(indices, shape, strides):
                yields.append(position := threads[0].like(index).value)
                fault = ops.Fault(IndexError, "")
                offset = builder.apply(ops.INDEX, offset, position, const(int32, size), stride, attr=fault)
            values, results = ([], [Value(float32)]) if op is LOAD else ([const(float32, 1)], [])
            builder.append(op, (self.root, NULL, offset, *values), results, (0,))
        self.program = Program("launch", builder.finish(yields))
        self.accesses = find_accesses(self.program, {self.root: strides})

    def analyse(self, knows_sizes=True, knows_argument=True):
        extents, shape = ([n if knows_sizes else math.inf for n in sizes] for sizes in (self.extents, self.shape))
        footprints = Footprints(IndexSlice(self.program, self.accesses), extents, self.known if knows_argument else {})
        regions = {self.root: AliasClass(frozenset([self.root]), shape)}
        return analyse_dependences(self.accesses, regions, footprints, Pass.RECORDED), footprints

    def visits(self):
        """For each element, the threads that touch it and the access by which they do."""
        memory, found, rank = np.zeros(self.shape, np.float32), defaultdict(list), len(self.shape)
        for thread in np.ndindex(self.extents):
            indices = interpret(self.program, [memory.ctypes.data, *self.known.values(), *memory.strides], thread)
            for k, access in enumerate(self.accesses):
                element = tuple(index % size for index, size in zip(indices[k * rank :], self.shape))
                found[element].append((thread, access))
        return found


def random_launch(rng):
    extents = rng.choice([(17,), (9,), (8, 3), (16, 2), (1, 5), (3, 4)])
    shape = rng.choice([(17,), (24,), (60,), (300,), (17, 9), (24, 24)])

    def index(i, j, n, depth):
        if depth == 0:
            return rng.choice([i, i, i, j, j, n, i.like(rng.randint(-3, 4))])
        a, b, c = index(i, j, n, depth - 1), index(i, j, n, rng.randrange(depth)), rng.randint(-3, 4)
        if rng.random() < 0.7:
            return rng.choice([a + b, a - b, a * c, a * c + b, a * n + b, a + c, -a])
        narrow = (a * 40).cast(rng.choice([int8, uint8])).cast(int32) / 40
        op = rng.choice([ops.MIN, ops.MAX, ops.DIV, ops.REM, ops.AND, ops.MUL, ops.XOR])
        return rng.choice([a.apply(op, b), a.apply(op, c), (a < b).where(a, c), narrow])

    def accesses(i, j, n):
        common = [index(i, j, n, rng.randrange(3)) for _ in shape]
        for op in rng.choices(rng.choice([[ADD], [LOAD, STORE], [LOAD, STORE, ADD]]), k=rng.randint(1, 3)):
            nearby = [x + rng.choice([0, 0, 0, 1, -1, 2, 12, -shape[0]]) for x in common]
            yield op, *(x if rng.random() < 0.85 else index(i, j, n, 1) for x in nearby)

    return Launch(accesses, extents, shape, rng.randint(-1, 5))


def check_conclusions(launch, visits, knows_sizes, knows_argument):
    dependences, footprints = launch.analyse(knows_sizes, knows_argument)
    shape = launch.shape if knows_sizes else [math.inf] * len(launch.shape)
    boxes = {access: fill(footprints.outline([access], len(shape)), shape, launch.known) for access in launch.accesses}
    for element, visitors in visits.items():
        for _, access in visitors:
            assert all(low <= index <= high for index, (low, high) in zip(element, boxes[access]))
        for (t, a), (u, b) in itertools.combinations(visitors, 2):
            used = {a.inst.op, b.inst.op}
            if used == {LOAD}:
                continue
            assert LOAD not in used or dependences.read_write
            assert ADD not in used or used == {ADD} or not dependences.deferrable
            if t != u and not (used == {ADD} and dependences.private):
                assert LOAD not in used or dependences.one_at_a_time
                assert dependences.split is not Split.ANYWHERE
                assert dependences.split is Split.NOWHERE or abs(t[0] - u[0]) <= (
                    dependences.halo if used == {ADD} else 0
                )


def test_conclusions_hold_for_random_indices(program_seed):
    rng, checked = random.Random(program_seed), 0
    while checked < 40:
        launch = random_launch(rng)
        try:
            visits = launch.visits()
        except IndexError:
            continue
        for known in [(True, True), (True, False), (False, False)]:
            check_conclusions(launch, visits, *known)
        checked += 1


@pytest.mark.parametrize(
    "accesses, extents, shape",
    [
        (lambda i, j, n: [(LOAD, i), (STORE, i)], (64,), (64,)),
        (lambda i, j, n: [(LOAD, 2 * i), (STORE, 2 * i + 1)], (64,), (128,)),
        (lambda i, j, n: [(STORE, i * n + j)], (64, 3), (192,)),
        (lambda i, j, n: [(LOAD, n, i - 1), (LOAD, n, i), (STORE, n + 1, i)], (64,), (8, 64)),
    ],
    ids=["in place", "interleaved", "flattened", "history"],
)
def test_common_launches_are_proved_independent(accesses, extents, shape):
    assert Launch(accesses, extents, shape).analyse()[0].is_independent


def test_a_step_of_a_history_is_independent_whatever_its_number():
    launch = Launch(lambda i, j, n: [(LOAD, n - 1, i - 1), (LOAD, n, i), (STORE, n + 1, i)], (64,), (8, 64))
    dependences, _ = launch.analyse(knows_argument=False)
    assert dependences.is_independent
    assert not dependences.read_write


def test_rows_that_are_a_whole_size_apart_may_be_one():
    launch = Launch(lambda i, j, n: [(LOAD, n - 2, i - 1), (STORE, n, i)], (64,), (2, 64), n=1)
    assert launch.analyse(knows_argument=False)[0].one_at_a_time


def test_the_adds_of_a_stencil_need_only_a_halo():
    dependences, _ = Launch(lambda i, j, n: [(ADD, i), (ADD, i + 2)], (64,), (66,)).analyse()
    assert (dependences.halo, dependences.private, dependences.one_at_a_time) == (2, {}, False)


def test_scattered_adds_go_to_private_buffers():
    dependences, _ = Launch(lambda i, j, n: [(ADD, (i * i).apply(ops.REM, 7))], (64,), (7,)).analyse()
    assert dependences.private
    assert dependences.split is Split.ANYWHERE


def test_a_running_sum_is_kept_in_thread_order():
    dependences, _ = Launch(lambda i, j, n: [(LOAD, i), (STORE, i + 1)], (64,), (65,)).analyse()
    assert (dependences.one_at_a_time, dependences.split) == (True, Split.NOWHERE)


@pytest.mark.parametrize("shift", [1, 3])
def test_a_stencil_that_is_clamped_at_the_edges_needs_only_a_halo_too(shift):
    def accesses(i, j, n):
        return [(ADD, (i + step).apply(ops.MAX, 0).apply(ops.MIN, 63), j) for step in (-shift, 0, shift)]

    launch = Launch(accesses, (64, 4), (64, 4))
    dependences, _ = launch.analyse()
    farthest = max(abs(t[0] - u[0]) for found in launch.visits().values() for (t, _) in found for (u, _) in found)
    assert not dependences.private and farthest <= dependences.halo <= 2 * shift


@pytest.mark.parametrize(
    "store, at, kind, expected",
    [
        ("store[0]", "%own", Pass.PLAIN, (False, Split.ANYWHERE, {"a"})),
        ("store[0]", "%next", Pass.PLAIN, (True, Split.NOWHERE, {"a"})),
        ("store[4]", "%next", Pass.PLAIN, (False, Split.ANYWHERE, set())),
        ("store[0]", "%next", Pass.ADJOINT, (False, Split.NOWHERE, {"a"})),
    ],
    ids=["own element", "a neighbour's", "another field", "an adjoint"],
)
def test_a_store_orders_threads_only_if_another_thread_loads_its_bytes(store, at, kind, expected):
    program, values = read(f"""
        program p(a: pointer, step: int64, size: int32):
          %i: int32 = tid[0]
          %j: int32 = add %i, 1
          %own: int64 = index 0, %i, size, step
          %next: int64 = index 0, %j, size, step
          %x: float32 = load[0] a, null, %own
          {store} a, null, {at}, %x
    """)
    accesses = find_accesses(program, {values.a: [values.step]})
    footprints = Footprints(IndexSlice(program, accesses), [64], {})
    found = analyse_dependences(accesses, {values.a: AliasClass(frozenset([values.a]), [65])}, footprints, kind)
    assert (found.one_at_a_time, found.split, names(found.read_write)) == expected
