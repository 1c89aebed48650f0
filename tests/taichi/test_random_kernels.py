"""Random kernels, against twins in plain Python that spell out each cast and carry derivatives in dual numbers."""

import math
import random
import runpy
from typing import NamedTuple

import numpy as np
import pytest

import treadle.taichi as ti

ROWS, COLUMNS = 11, 3


class Unclear(Exception):
    """The twin has come so near a jump, or grown so large, that rounding might decide the result."""


class Dual:
    def __init__(self, value, slopes=0.0):
        if abs(value) > 1e5:
            raise Unclear
        self.value, self.slopes = float(value), slopes

    def __add__(self, other):
        return Dual(self.value + other.value, self.slopes + other.slopes)

    def __sub__(self, other):
        return self + other * Dual(-1)

    def __mul__(self, other):
        return Dual(self.value * other.value, self.slopes * other.value + other.slopes * self.value)

    def __truediv__(self, other):
        quotient = self.value / other.value
        return Dual(quotient, (self.slopes - other.slopes * quotient) / other.value)

    def __floordiv__(self, other):
        return Dual(math.floor((self / other).clear_of_integers()))

    def __mod__(self, other):
        return self - self // other * other

    def __lt__(self, other):
        return (self - other).clear_of(0) < 0

    def clear_of(self, jump):
        if abs(self.value - jump) < 1e-7 and (self.value != jump or np.any(self.slopes)):
            raise Unclear
        return self.value

    def clear_of_integers(self):
        return self.clear_of(round(self.value))


def whole(number):
    if abs(number) > 1e5:
        raise Unclear
    return int(number)


TWIN_NAMES = {
    "Dual": Dual,
    "whole": whole,
    "truncated": lambda x: int(x.clear_of_integers()),
    "sin": lambda x: Dual(math.sin(x.value), x.slopes * math.cos(x.value)),
    "smaller": lambda a, b: a if a < b else b,
}


class Text(NamedTuple):
    kernel: str
    twin: str
    is_float: bool = False

    def cast(self, to_float):
        """What the twin must write where the kernel converts implicitly."""
        return self.twin if to_float == self.is_float else f"{'Dual' if to_float else 'truncated'}({self.twin})"


class Writer:
    def __init__(self, rng):
        self.rng, self.lines, self.count, self.row = rng, [], 0, "n"
        self.variables, self.assignable = {"n": False, "s": True}, []

    def line(self, depth, kernel, twin=None):
        self.lines.append(tuple("    " * depth + text for text in (kernel, twin or kernel)))

    def column(self):
        index = self.integer(1)
        return Text(f"{index.kernel} % {COLUMNS}", f"{index.twin} % {COLUMNS}")

    def leaf(self):
        kind = self.rng.random()
        if kind < 0.5:
            name = self.rng.choice(list(self.variables))
            return Text(name, name, self.variables[name])
        if kind < 0.75:
            column = self.column()
            return Text(f"x[{self.row}][{column.kernel}]", f"x[{self.row}, {column.twin}]", True)
        number = self.rng.choice([-7, -2, 1, 3, 5, -1.3, 0.7, 2.1])
        return Text(f"({number})", f"Dual({number})" if number % 1 else f"({number})", bool(number % 1))

    def integer(self, depth):
        value = self.expression(depth)
        return Text(f"int({value.kernel})" if value.is_float else value.kernel, value.cast(False))

    def condition(self):
        a, b = self.expression(1), self.expression(1)
        is_float = a.is_float or b.is_float
        return Text(f"({a.kernel} < {b.kernel})", f"({a.cast(is_float)} < {b.cast(is_float)})")

    def expression(self, depth):
        if depth == 0 or self.rng.random() < 0.3:
            return self.leaf()
        a, b = self.expression(depth - 1), self.expression(depth - 1)
        form = self.rng.choice(["+", "-", "*", "/", "//", "%", "%", "**", "sin", "min", "if", "select", "<"])
        if form in ("/", "//", "%"):
            sign = self.rng.choice([1, -1])
            twin = f"({b.twin} * {b.twin} + Dual(2)) * Dual({sign})" if b.is_float else f"({b.twin} ** 2 + 2) * {sign}"
            b = Text(f"(({b.kernel} ** 2 + 2) * {sign})", f"({twin})", b.is_float)
        is_float = form in ("/", "sin") or a.is_float or (b.is_float and form != "**")
        x, y, test = a.cast(is_float), b.cast(is_float), self.condition() if form in ("if", "select", "<") else a
        kernel, twin = {
            "**": (f"({a.kernel} ** 2)", f"({x} * {x})"),
            "sin": (f"ti.sin({a.kernel})", f"sin({x})"),
            "min": (f"min({a.kernel}, {b.kernel})", f"smaller({x}, {y})"),
            "if": (f"({a.kernel} if {test.kernel} else {b.kernel})", f"({x} if {test.twin} else {y})"),
            "select": (f"ti.select({test.kernel}, {a.kernel}, {b.kernel})", f"({x} if {test.twin} else {y})"),
            "<": (f"({test.kernel} * {a.kernel} + {b.kernel})", f"({test.cast(is_float)} * {x} + {y})"),
        }.get(form, (f"({a.kernel} {form} {b.kernel})", f"({x} {form} {y})"))
        return Text(kernel, twin if is_float else f"whole({twin})", is_float)

    def fresh(self, is_float):
        self.count += 1
        self.variables[name := f"v{self.count}"] = is_float
        return name

    def declare(self, depth):
        value = self.expression(2)
        self.assignable.append(name := self.fresh(value.is_float))
        self.line(depth, f"{name} = {value.kernel}", f"{name} = {value.twin}")

    def assign(self, depth):
        """A variable keeps its first type. `+=` converts its operand first, and `*=` its result."""
        name, value, form = self.rng.choice(self.assignable), self.expression(2), self.rng.choice(["=", "+=", "*="])
        old = Text(name, name, self.variables[name])
        is_float = old.is_float or value.is_float
        product = Text("", f"{old.cast(is_float)} * {value.cast(is_float)}", is_float)
        twin = {"=": "{}", "+=": name + " + {}", "*=": "{}"}[form].format(
            (product if form == "*=" else value).cast(old.is_float)
        )
        self.line(depth, f"{name} {form} {value.kernel}", f"{name} = {twin if old.is_float else f'whole({twin})'}")

    def write(self, depth):
        value, column, form = self.expression(2), self.column(), self.rng.choice(["=", "+=", "-=", "*="])
        name = self.rng.choice(["x", "out", "out"])
        kernel, twin = f"{name}[{self.row}][{column.kernel}]", f"{name}[{self.row}, {column.twin}]"
        self.line(depth, f"{kernel} {form} {value.kernel}", f"{twin} {form} {value.cast(True)}")

    def block(self, depth, heading, may_leave=False, counter=None):
        outer = dict(self.variables), list(self.assignable)
        self.line(depth, *heading)
        self.variables |= {counter: False} if counter else {}
        for _ in range(self.rng.randint(1, 3)):
            self.statement(depth + 1, may_leave)
        self.variables, self.assignable = outer

    def statement(self, depth, may_leave):
        kind = self.rng.random() * (1 if depth < 4 else 0.65)
        if kind < 0.6:
            self.rng.choice([self.declare, self.assign, self.assign, self.write, self.write])(depth)
        elif kind < 0.65 or (kind < 0.72 and may_leave):
            test = self.condition()
            self.line(depth, f"if {test.kernel}:", f"if {test.twin}:")
            self.line(depth + 1, self.rng.choice(["break", "continue"]) if may_leave else "pass")
        elif kind < 0.8:
            test = self.condition()
            self.block(depth, (f"if {test.kernel}:", f"if {test.twin}:"), may_leave)
            self.block(depth, ("else:",), may_leave)
        else:
            self.loop(depth)

    def loop(self, depth):
        bound, kind = self.column(), self.rng.choice(["range", "static", "while"])
        name = self.fresh(False)
        del self.variables[name]
        if kind == "while":
            self.line(depth, f"{name} = 0")
            self.line(depth, f"while {name} <= {bound.kernel}:", f"while {name} <= {bound.twin}:")
            self.block(depth, (f"    {name} += 1",), True, name)
        elif kind == "static":
            self.block(depth, (f"for {name} in ti.static(range(2)):", f"for {name} in range(2):"), True, name)
        else:
            self.block(
                depth,
                (f"for {name} in range(-1, {bound.kernel}):", f"for {name} in range(-1, {bound.twin}):"),
                True,
                name,
            )

    def program(self):
        """Serial statements alternate with parallel loops, which read the serial variables and add to one."""
        self.line(1, "total = s", "total = s")
        self.declare(1)
        for _ in range(2):
            serial, self.assignable, self.row = (dict(self.variables), self.assignable), [], "i"
            self.line(1, f"for i in range({ROWS}):")
            self.variables["i"] = False
            self.declare(2)
            for _ in range(3):
                self.statement(2, False)
            term = self.expression(2)
            self.line(2, f"total += {term.kernel}", f"total += {term.cast(True)}")
            (self.variables, self.assignable), self.row = serial, "n"
            self.line(1, f"{self.fresh(True)} = ti.sin(total)", f"v{self.count} = sin(total)")
            self.assign(1)
            self.write(1)
        self.line(1, "out[0][0] += total", "out[0, 0] += total")
        kernel, twin = map("\n".join, zip(*self.lines))
        heading = (
            "import treadle.taichi as ti\n@ti.kernel\ndef run(x: ti.template(), out: ti.template(), n: int, s: float):"
        )
        return f"{heading}\n{kernel}\n", f"def run(x, out, n, s):\n{twin}\n"


def run_twin(text, inputs, n, s):
    """Return the final `x` and `out` as one vector, and its Jacobian with respect to the first `x`."""
    exec(text, names := dict(TWIN_NAMES))
    x = np.array(list(map(Dual, inputs.flat, np.eye(inputs.size)))).reshape(inputs.shape)
    out = np.full(inputs.shape, Dual(0))
    names["run"](x, out, n, Dual(s))
    results = [*x.flat, *out.flat]
    return np.array([r.value for r in results]), np.array([r.slopes + np.zeros(inputs.size) for r in results])


@pytest.mark.filterwarnings("ignore:this converts")
def test_values_and_both_derivatives(program_seed, tmp_path):
    rng, numbers = random.Random(program_seed), np.random.default_rng(program_seed)
    inputs, n, s = numbers.uniform(-3, 3, (ROWS, COLUMNS)), rng.randrange(ROWS), rng.uniform(-2, 2)
    while True:
        kernel, twin = Writer(rng).program()
        try:
            values, jacobian = run_twin(twin, inputs, n, s)
            break
        except Unclear:
            continue
    (tmp_path / "program.py").write_text(kernel)
    ti.init(default_fp=ti.f64)
    run = runpy.run_path(str(tmp_path / "program.py"))["run"]
    x, out, weights = (ti.Vector.field(COLUMNS, float, ROWS, needs_grad=True, needs_dual=True) for _ in range(3))
    loss = ti.field(float, (), needs_grad=True)
    weights.from_numpy(numbers.uniform(0.5, 1.5, inputs.shape))

    @ti.kernel
    def weigh():
        for i in x:
            loss[None] += weights[i].dot(x[i] + out[i])

    def start():
        x.from_numpy(inputs)
        out.fill(0)

    def assert_close(fields, expected):
        found = np.concatenate([field.to_numpy().ravel() for field in fields])
        np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-8 * max(1, abs(expected).max()), err_msg=kernel)

    start()
    run(x, out, n, s)
    assert_close([x, out], values)

    start()
    with ti.ad.Tape(loss):
        run(x, out, n, s)
        weigh()
    assert_close([x, out], values)
    assert_close([x.grad], np.tile(weights.to_numpy().ravel(), 2) @ jacobian)

    start()
    direction = numbers.uniform(-1, 1, inputs.size)
    with ti.ad.FwdMode([x, out], x, direction):
        run(x, out, n, s)
    assert_close([x.dual, out.dual], jacobian @ direction)
