"""Seeded random programs, written without the builder's simplifications, and the memory that they work on.

No thread's result depends on the order of the threads, and nothing is left that the IR does not define, so every way
of running a program must leave the same numbers. A `smooth` program has only float64s that stay moderate, which suits
finite differences. In a `racy` one, threads also overwrite each other, so only its gradient can be checked.
"""

import math
import random
from dataclasses import dataclass

import numpy as np

from treadle.ir import ops
from treadle.ir.builder import Builder, loop_parameters
from treadle.ir.core import TRUE, Program, Value, const
from treadle.types import scalars
from treadle.types.scalars import SCALARS, bfloat16, float32, float64, int32, int64, pointer, uint64

THREADS = 19
SIZE = 2 * THREADS + 2
OUT_OF_BOUNDS = ops.Fault(IndexError, "index {value} is out of bounds for size {size}")

ARITHMETIC = [ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.REM, ops.NEG, ops.ABS, ops.MIN, ops.MAX]
EXACT = {
    "f": [*ARITHMETIC, ops.ADD, ops.MUL, ops.COPYSIGN, ops.FLOOR, ops.CEIL, ops.TRUNC, ops.RINT, ops.SQRT],
    "i": [*ARITHMETIC, ops.ADD, ops.AND, ops.OR, ops.XOR, ops.NOT, ops.SHL, ops.SHR],
    "b": [ops.AND, ops.OR, ops.XOR, ops.NOT],
}
EXACT["u"] = EXACT["i"]
SMOOTH = [ops.ADD, ops.SUB, ops.MUL, ops.MUL, ops.NEG, ops.SIN, ops.TANH, ops.MIN, ops.MAX, ops.ABS]
UPDATES = [ops.STORE, ops.STORE, ops.ACCUMULATE, ops.FETCH_ADD, ops.FETCH_MIN, ops.FETCH_MAX, ops.EXCHANGE]
INTEGER_UPDATES = [ops.FETCH_AND, ops.FETCH_OR, ops.FETCH_XOR, ops.COMPARE_EXCHANGE]


@dataclass(eq=False)
class Buffer:
    """An array of structs. Any thread reads a "table" and adds to "sums"; each has two elements of an "own" buffer."""

    role: str
    types: list

    def __post_init__(self):
        self.data, self.grad = Value(pointer), Value(pointer)
        self.dtype = np.dtype([(f"f{k}", dtype.storage) for k, dtype in enumerate(self.types)], align=True)

    def places(self, fields):
        return tuple(self.dtype.fields[f"f{k}"][1] for k in fields)


class RandomProgram:
    def __init__(self, seed, smooth=False, racy=False):
        self.seed, self.smooth, self.racy, self.rng = seed, smooth, racy, random.Random(seed)
        rng = self.rng
        self.numeric = [float64] if smooth else [SCALARS[1 + seed % 12], rng.choice(SCALARS[1:]), float32]
        self.types = [*self.numeric, *self.numeric, int32, scalars.bool]
        self.buffers = [self.buffer(role) for role in ("table", "table", "own", "own", "sums")]
        self.uniforms = {Value(dtype): self.number(rng, dtype) for dtype in dict.fromkeys(self.types)}
        self.builder, self.depth = Builder(), 0
        self.tid = self.emit(ops.TID, attr=0, dtype=int32)
        self.visible = [*self.uniforms, self.tid]
        for buffer in self.buffers[:2]:
            self.access(ops.LOAD, buffer, self.tid, range(len(buffer.types)))
        self.statements(30)

        outputs = [value for value in self.visible if value.inst and (value.inst.blocks or rng.random() < 0.2)]
        outputs = [value for value in outputs if value.type is float64 or not smooth] or [self.pick(self.numeric[0])]
        self.buffers.append(last := Buffer("own", [value.type for value in outputs]))
        operands = [last.data, last.grad, self.offset(last, self.tid), *outputs]
        self.builder.append(ops.STORE, operands, (), last.places(range(len(outputs))))
        self.builder.block.params = [*(b.data for b in self.buffers), *(b.grad for b in self.buffers), *self.uniforms]
        self.program = Program(f"random{seed}", self.builder.finish())

    # Memory to run on

    def memory(self, salt=0):
        """An array for each buffer, the same at each call."""
        rng, arrays = random.Random(f"{self.seed} {salt}"), [np.zeros(SIZE, buffer.dtype) for buffer in self.buffers]
        for buffer, array in zip(self.buffers, arrays):
            for name, dtype in zip(buffer.dtype.names, buffer.types):
                if buffer.role != "sums" or self.smooth:
                    stored = b"".join(bytes(dtype(self.number(rng, dtype))) for _ in range(SIZE))
                    array[name] = np.frombuffer(stored, dtype.storage)
        return arrays

    def arguments(self, data, grads=None):
        addresses = [array.ctypes.data for array in (*data, *(grads or ()))] + [0] * len(data) * (grads is None)
        return [*addresses, *self.uniforms.values()]

    def assert_same(self, actual, expected):
        for position, (buffer, a, b) in enumerate(zip(self.buffers, actual, expected)):
            for name, dtype in zip(buffer.dtype.names, buffer.types):
                columns = [(x[name].astype("u4") << 16).view("f4") if dtype is bfloat16 else x[name] for x in (a, b)]
                np.testing.assert_array_equal(*columns, f"buffer {position}, {dtype.__name__} field {name}")

    def number(self, rng, dtype):
        if dtype.kind == "b":
            return rng.random() < 0.5
        if dtype.kind != "f":
            extremes = [-1, 1 << dtype.bits - 1, (1 << dtype.bits - 1) - 1, rng.getrandbits(64)]
            return dtype.convert(rng.choice(extremes) if rng.random() < 0.2 else rng.randint(-4, 9))
        if self.smooth:
            return rng.uniform(-1.5, 1.5)
        special = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, 2.5, math.inf, math.nan, 3e-6, 6e4, 1e-40]
        return dtype.convert(rng.choice(special) if rng.random() < 0.2 else rng.uniform(-4, 4))

    def buffer(self, role):
        count, choices = self.rng.choice([1, 1, 2, 3, 4, 5]), self.numeric if self.smooth else self.types
        choices = [dtype for dtype in choices if dtype.kind != "b" or role != "sums"]
        return Buffer(
            role, self.rng.choices(choices, k=count) if self.chance(0.3) else [self.rng.choice(choices)] * count
        )

    # Values

    def chance(self, probability):
        return self.rng.random() < probability

    def emit(self, op, *operands, attr=None, dtype=None):
        dtype = dtype or op.result or next(x for x in reversed(operands) if isinstance(x, Value)).type
        model = next((x.type for x in reversed(operands) if isinstance(x, Value)), None)
        operands = [x if isinstance(x, Value) else const(model, x) for x in operands]
        return self.builder.append(op, operands, [Value(dtype)], attr)[0]

    def pick(self, dtype):
        """A value of this type, more likely a recent one."""
        found = [value for value in self.visible if value.type is dtype]
        if not found or self.chance(0.12):
            return const(dtype, self.number(self.rng, dtype))
        return found[-1 - int(len(found) * self.rng.random() ** 2.5)]

    def cast(self, value, dtype):
        if value.type.kind == "f" and dtype.kind in "iu":
            value = self.emit(ops.MAX, self.emit(ops.MIN, value, 100.0), 0.0 if dtype is uint64 else -100.0)
        return value if value.type is dtype else self.emit(ops.CAST, value, attr=dtype, dtype=dtype)

    def small(self, bound):
        """An int32 of magnitude below `bound`."""
        return self.emit(ops.REM, self.pick(int32) if self.chance(0.6) else self.tid, bound)

    def condition(self):
        if self.chance(0.2):
            return self.pick(scalars.bool)
        if self.chance(0.3):
            return self.emit(ops.LT, self.small(self.rng.choice([3, 7, 100])), self.rng.randint(0, 5))
        dtype = self.rng.choice(self.types)
        op = ops.LT if self.smooth and dtype is float64 else self.rng.choice([ops.LT, ops.LT, ops.LE, ops.EQ, ops.NE])
        return self.emit(op, self.pick(dtype), self.pick(dtype))

    def arithmetic(self):
        dtype = self.rng.choice(self.types)
        op = self.rng.choice(SMOOTH if self.smooth and dtype is float64 else EXACT[dtype.kind])
        operands = [self.pick(dtype) for _ in range(op.arity)]
        if op in (ops.SHL, ops.SHR):
            operands[1] = self.emit(ops.AND, operands[1], dtype.bits - 1)
        if op is ops.COPYSIGN:  # The sign of a NaN is not defined.
            operands[1] = self.emit(ops.MAX, operands[1], -1.0)
        result = self.emit(op, *operands)
        if op in (ops.MIN, ops.MAX) and dtype.kind == "f":  # Nor is which of two zeros is the lesser.
            return self.emit(ops.ADD, result, 0.0)
        return self.emit(ops.SIN, result) if self.smooth and op is ops.MUL and dtype is float64 else result

    def conversion(self):
        source, target = self.rng.choice(self.types), self.rng.choice(self.types)
        if self.smooth:
            return self.cast(self.small(3), float64)
        return self.cast(self.pick(source), target)

    def selection(self):
        dtype = self.rng.choice(self.types)
        return self.emit(ops.SELECT, self.condition(), self.pick(dtype), self.pick(dtype))

    # Statements

    def statements(self, count):
        for _ in range(count):
            roll = self.rng.random()
            if roll < 0.16 and self.depth < 3:
                self.visible += self.branch() if roll < 0.09 else self.loop()
            elif roll < 0.4:
                self.memory_op()
            else:
                make = self.rng.choices(
                    [self.arithmetic, self.conversion, self.selection, self.condition], [8, 2, 1, 1]
                )
                self.visible.append(make[0]())

    def block(self, params, yields):
        outer, self.depth = len(self.visible), self.depth + 1
        with self.builder.nested(params) as block:
            self.visible += [*params[1:], *(self.cast(iteration, int32) for iteration in params[:1])]
            self.statements(self.rng.randint(0, 7))
            block.yields = yields()
        del self.visible[outer:]
        self.depth -= 1
        return block

    def branch(self):
        condition, types = self.condition(), self.rng.choices(self.types, k=self.rng.randint(0, 3))
        arms = [self.block((), lambda: list(map(self.pick, types))) for _ in range(2)]
        return self.builder.append(ops.IF, [condition], list(map(Value, types)), None, arms)

    def loop(self):
        limit = const(int64, self.rng.randint(-1, 4)) if self.chance(0.35) else self.cast(self.small(5), int64)
        initial = list(map(self.pick, self.rng.choices(self.types, k=self.rng.randint(0, 3))))
        descending = self.chance(0.3)

        def yields():
            go_on = TRUE if descending or self.chance(0.5) else self.condition()
            return [go_on, *(self.pick(value.type) for value in initial)]

        body = self.block(loop_parameters(initial), yields)
        trips, *carried = self.builder.close_loop(limit, initial, body, descending)
        return [self.cast(trips, int32), *carried]

    def memory_op(self):
        rng, buffer = self.rng, self.rng.choice(self.buffers)
        everything = range(len(buffer.types))
        fields = everything if self.chance(0.6) else sorted(rng.sample(everything, rng.randint(1, len(everything))))
        if buffer.role != "own":
            op = ops.LOAD if buffer.role == "table" else ops.ACCUMULATE
            return self.access(op, buffer, self.any_index(), fields)
        kinds = {buffer.types[k].kind for k in fields}
        choices = [ops.STORE] if "b" in kinds else UPDATES if "f" in kinds else UPDATES + INTEGER_UPDATES
        if self.racy:  # For the others, the runtime would have threads run one at a time.
            choices = [ops.STORE, ops.STORE, ops.ACCUMULATE, ops.FETCH_ADD, ops.EXCHANGE]
        op = ops.LOAD if not self.racy and self.chance(0.4) else rng.choice(choices)
        is_single = op in (ops.COMPARE_EXCHANGE, ops.FETCH_MIN, ops.FETCH_MAX)
        index = self.any_index() if self.racy else self.own_index()
        return self.access(op, buffer, index, fields[:1] if is_single else fields)

    def any_index(self):
        match self.rng.randrange(6):
            case 0:
                return const(int32, self.rng.randrange(-SIZE, SIZE))
            case 1:
                return self.small(SIZE)
            case 2:
                return self.emit(ops.SUB, self.rng.randint(-5, 5), self.tid)
            case 3:
                return self.emit(ops.ADD, self.emit(ops.MUL, self.tid, 2), self.rng.randint(-9, 1))
        return self.emit(ops.ADD, self.tid, self.rng.randint(-THREADS, THREADS))

    def own_index(self):
        shift = self.rng.choice([0, THREADS, -SIZE, None])
        if shift is None:
            shift = self.emit(ops.MUL, self.cast(self.condition(), int32), THREADS)
        return self.emit(ops.ADD, self.tid, shift)

    def offset(self, buffer, index):
        sizes = const(int32, SIZE), const(int64, buffer.dtype.itemsize)
        return self.emit(ops.INDEX, const(int64, 0), index, *sizes, attr=OUT_OF_BOUNDS)

    def access(self, op, buffer, index, fields):
        types = [buffer.types[k] for k in fields]
        values = [] if op is ops.LOAD else list(map(self.pick, types * (1 + (op is ops.COMPARE_EXCHANGE))))
        if buffer.role == "sums" and not self.smooth:  # Sums of small whole numbers are exact in any order.
            values = [self.cast(self.condition(), x.type) if x.type.kind == "f" else x for x in values]
        results = [] if op in (ops.STORE, ops.ACCUMULATE) else list(map(Value, types))
        operands = [buffer.data, buffer.grad, self.offset(buffer, index), *values]
        self.visible += self.builder.append(op, operands, results, buffer.places(fields))
