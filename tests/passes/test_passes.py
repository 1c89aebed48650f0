"""Each pass on a few lines of IR."""

import textwrap

from treadle.ir import ops
from treadle.ir.builder import Builder
from treadle.ir.core import NULL, TRUE, Program, Value, const
from treadle.ir.expr import Expr
from treadle.ir.printer import show
from treadle.ir.verifier import verify
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.finite_checks import add_finite_checks
from treadle.passes.fma import fuse_multiply_adds
from treadle.passes.hoist import hoist
from treadle.passes.simplify import simplify
from treadle.passes.sink import sink
from treadle.types.scalars import float32, int64, pointer


class Draft(Builder):
    """A program of two floats `x` and `y`, a count `n` and a pointer `p`."""

    def __init__(self):
        super().__init__([Value(float32, "x"), Value(float32, "y"), Value(int64, "n"), Value(pointer, "p")])
        self.x, self.y, self.n, self.p = (Expr(self, param) for param in self.block.params)
        self.address = self.p.value, NULL, const(int64, 0)

    def load(self, *places):
        return [self.x.like(value) for value in self.effect(ops.LOAD, self.address, places, [float32] * len(places))]

    def store(self, value):
        self.effect(ops.STORE, (*self.address, value.value), (0,))

    def repeat(self, limit, initial, step):
        def body(_, *carried):
            return [TRUE, *(value.value for value in step(*map(self.x.like, carried)))]

        return map(self.x.like, self.loop(self.n.like(limit).value, [value.value for value in initial], body)[1:])

    def choose(self, condition, a, b):
        return self.x.like(*self.branch(condition.value, lambda: [a.value], lambda: [b.value]))

    def check(self, run, results, expected):
        program = run(Program("p", self.finish([result.value for result in results])))
        verify(program)
        assert textwrap.dedent(show(program).split("\n", 1)[1]) == textwrap.dedent(expected).strip()


def test_a_short_loop_is_unrolled():
    b = Draft()
    [power] = b.repeat(2, [b.x], lambda total: [total * b.y])
    expected = """
        %0: float32 = mul x, y
        %1: float32 = mul %0, y
        yield %1
    """
    b.check(simplify, [power], expected)


def test_a_loop_stops_carrying_what_never_changes():
    b = Draft()
    results = list(b.repeat(b.n, [b.x, b.y], lambda total, factor: [total * factor, factor]))
    expected = """
        %0: int64, %1: float32 = loop n, x
          body(%2: int64, %3: float32):
            %4: float32 = mul %3, y
            yield True, %4
        yield %1, y
    """
    b.check(simplify, results, expected)


def test_dead_code_includes_fields_and_values_that_only_feed_themselves():
    b = Draft()
    unused, used = b.load(0, 4)
    _, total = b.repeat(b.n, [unused, used], lambda dead, live: [dead * live, live + b.x])
    expected = """
        %0: float32 = load[4] p, null, 0
        %1: int64, %2: float32 = loop n, %0
          body(%3: int64, %4: float32):
            %5: float32 = add %4, x
            yield True, %5
        yield %2
    """
    b.check(remove_dead_code, [total], expected)


def test_an_unused_check_stays_and_an_unused_fetch_becomes_an_add():
    b = Draft()
    (b.x < b.y).apply(ops.CHECK, b.x, attr=ops.Fault(ValueError, ""))
    b.effect(ops.FETCH_ADD, (*b.address, b.x.value), (0,), [float32])
    expected = """
        %0: bool = lt x, y
        %1: float32 = check %0, x
        accumulate[0] p, null, 0, x
    """
    b.check(remove_dead_code, [], expected)


def test_work_sinks_into_the_arm_that_uses_it_but_no_load_passes_a_store():
    b = Draft()
    [loaded] = b.load(0)
    root = loaded.apply(ops.SQRT)
    b.store(b.y)
    expected = """
        %0: float32 = load[0] p, null, 0
        store[0] p, null, 0, y
        %1: bool = lt x, y
        %2: float32 = if %1
          then:
            %3: float32 = sqrt %0
            yield %3
          else:
            yield y
        yield %2
    """
    b.check(sink, [b.choose(b.x < b.y, root, b.y)], expected)


def test_a_product_is_fused_unless_it_is_one_of_a_difference_of_two():
    b = Draft()
    expected = """
        %0: float32 = fma x, y, 2.0
        %1: float32 = mul x, x
        %2: float32 = mul y, y
        %3: float32 = sub %1, %2
        yield %0, %3
    """
    results = [b.x * b.y + 2.0, b.x * b.x - b.y * b.y]
    b.check(lambda program: remove_dead_code(fuse_multiply_adds(program)), results, expected)


def test_arithmetic_is_hoisted_out_of_a_loop_and_a_load_is_not():
    b = Draft()
    [total] = b.repeat(b.n, [b.x], lambda total: [total + b.y.apply(ops.SIN) * b.load(0)[0]])
    expected = """
        %0: float32 = sin y
        %1: int64, %2: float32 = loop n, x
          body(%3: int64, %4: float32):
            %5: float32 = load[0] p, null, 0
            %6: float32 = mul %0, %5
            %7: float32 = add %4, %6
            yield True, %7
        yield %2
    """
    b.check(hoist, [total], expected)


def test_what_makes_a_number_is_checked_and_what_chooses_one_is_not():
    b = Draft()
    expected = """
        %0: float32 = div x, y
        %1: float32 = abs %0
        %2: bool = lt %1, inf
        %3: float32 = check %2, %0
        %4: float32 = min %0, y
        yield %4
    """
    b.check(add_finite_checks, [(b.x / b.y).apply(ops.MIN, b.y)], expected)
