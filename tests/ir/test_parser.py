"""The parser undoes the printer, and says what is wrong with a text."""

import math
import random
import textwrap

import numpy as np
import pytest
from random_ir import THREADS, RandomProgram
from running import interpret_all

import treadle as wp
from treadle.autodiff.log import Log, forward_program
from treadle.autodiff.reverse import adjoint_program
from treadle.errors import UnsupportedError
from treadle.ir import ops
from treadle.ir.builder import Builder
from treadle.ir.core import Block, Program, Value, const
from treadle.ir.interpreter import interpret
from treadle.ir.parser import ParseError, parse
from treadle.ir.printer import show
from treadle.ir.verifier import InvalidProgram, verify
from treadle.passes.pipeline import optimise
from treadle.types.scalars import FLOATS, SCALARS, float32, float64, int8, int32, int64, pointer


def used_parameters(program):
    used = Block((), program.block.body, program.block.yields).free_values()
    return [param for param in program.block.params if param in used]


class Comparison:
    """Asserts that two programs are the same but for the identity of their parts. It does not use the printer."""

    def __init__(self, original, copy):
        self.twins = {root: root for root in (ops.LOG_ROOT, ops.SCRATCH_ROOT)}
        assert original.name == copy.name
        self.blocks(Block(used_parameters(original), original.block.body, original.block.yields), copy.block)
        assert len(set(self.twins.values())) == len(self.twins)

    def values(self, these, those):
        for a, b in zip(these, those, strict=True):
            assert a.type is b.type
            assert b is (self.twins.setdefault(a, b) if a.constant is None else a)

    def blocks(self, a, b):
        self.values(a.params, b.params)
        for first, second in zip(a.body, b.body, strict=True):
            assert first.op is second.op
            self.values([*first.operands, *first.results], [*second.operands, *second.results])
            self.attributes(first.attr, second.attr)
            for pair in zip(first.blocks, second.blocks, strict=True):
                self.blocks(*pair)
        self.values(a.yields, b.yields)

    def attributes(self, a, b):
        assert type(a) is type(b)
        if isinstance(a, Block):
            self.blocks(a, b)
        elif isinstance(a, ops.Buffer | ops.Table | ops.Slot):
            assert self.twins.setdefault(a, b) is b
            for pair in zip(vars(a).values(), vars(b).values()):
                self.attributes(*pair)
        else:
            assert a == b and (a is ops.PROVED) == (b is ops.PROVED)


def read_back(program):
    copy = parse(text := show(program))
    Comparison(program, copy)
    assert show(copy) == text
    return copy


def test_a_random_program_comes_back_and_computes_the_same(program_seed):
    case = RandomProgram(program_seed)
    expected, actual = case.memory(), case.memory()
    interpret_all(case.program, case.arguments(expected), range(THREADS))
    arguments = dict(zip(case.program.block.params, case.arguments(actual)))
    used = [arguments[param] for param in used_parameters(case.program)]
    interpret_all(read_back(case.program), used, range(THREADS))
    case.assert_same(actual, expected)


def test_the_adjoint_of_a_random_program_comes_back(program_seed):
    primal = optimise(RandomProgram(program_seed, smooth=True).program)
    log = Log(result for inst in primal.block.walk() if inst.op in ops.MEMORY for result in inst.results)
    verify(read_back(adjoint_program(primal, log)))
    verify(read_back(forward_program(primal, log)))


def test_a_block_that_several_instructions_share_comes_back_as_copies():
    function = parse("program f(y: float32):\n  %0: float32 = mul y, y\n  yield %0").block
    builder = Builder([x := Value(float32, "x")])
    for _ in range(2):
        [x] = builder.append(ops.INLINE, [x], [Value(float32)], None, [function])
    copy = parse(text := show(Program("p", builder.finish([x]))))
    assert show(copy) == text
    assert interpret(optimise(copy), [3.0]) == [81.0]


def test_constants_of_random_bits_come_back(program_seed):
    rng = random.Random(program_seed)
    constants = [const(float32, 7.038530691851209e-26), const(float32, 7.038531308148791e-26), const(pointer, 4096)]
    for dtype in FLOATS:
        constants += [const(dtype, number) for number in (0.0, -0.0, math.inf, -math.inf, math.nan)]
    for dtype in SCALARS:
        stored = np.frombuffer(rng.randbytes(50 * dtype._size_), dtype.code).tolist()
        constants += [const(dtype, dtype.from_storage(bits)) for bits in stored]
    assert parse(show(Program("constants", Block(yields=constants)))).block.yields == constants


def test_names_and_strings_that_look_like_syntax_come_back():
    names = ["x", "x", "x.0", "inf", "True", "yield", "int32", "größe", "a b", "%0", "", "a.b[0].c", "information"]
    builder = Builder([Value(int32, name) for name in names])
    text = "%d ] # 'one' \"two\" \\ \n\u2028é"
    builder.effect(ops.PRINT, builder.block.params, text)
    builder.apply(ops.SAME, builder.block.params[0], attr=ops.Fault(UnsupportedError, text, stops=False))
    read_back(Program("<lambda> (1):", builder.finish(builder.block.params)))


@wp.func
def softened(x: float):
    return wp.round(x)


@wp.func_grad(softened)
def straight_through(x: float, result_adjoint: float):
    wp.adjoint[x] += result_adjoint


@wp.func
def potential(x: float):
    return wp.where(x > 0.0, wp.sin(x) * wp.log(x), 0.0)


@wp.kernel
def scalar_code(x: wp.array[float], links: wp.array[wp.int16], steps: int, out: wp.array[wp.float16]):
    i = wp.tid()
    history = wp.zeros(4, dtype=float)
    for step in range(steps):
        history[step % 4] = wp.grad(potential)(x[links[i]]) + softened(history[0])
        x[i] = x[i] * wp.atomic_max(x, 0, history[1])
        if x[i] > 9.0:
            wp.printf("stopped at %d\n", step)
            break
    out[i] = wp.float16(history[steps % 4])


Large = wp.types.matrix((12, 12), wp.float64)


@wp.kernel
def large_values(a: wp.array[Large], m: wp.array[wp.mat44], out: wp.array[Large]):
    i = wp.tid()
    out[i] = a[i] @ a[i]
    for _ in range(i):
        m[i] = wp.inverse(m[i])


@wp.kernel
def tile_code(a: wp.array2d[float], steps: int, out: wp.array2d[float]):
    i, j = wp.tid()
    total = wp.tile_load(a, (8, 8), (8 * i, 0))
    for _ in range(steps):
        total = wp.tile_map(wp.sin, total @ total)
        total[j % 8, 0] += a[i, j]
    wp.tile_atomic_add(out, total * wp.tile_sum(wp.tile(a[i, j]))[0])


@pytest.mark.parametrize("kernel", [scalar_code, large_values, tile_code], ids=lambda kernel: kernel.key)
@pytest.mark.parametrize(
    "stage",
    [("frontend",), ("ir",), ("ir", True), ("lowered",), ("lowered", True), ("lowered", True, "sm_80")],
    ids=str,
)
def test_the_listing_of_a_kernel_is_a_valid_program(kernel, stage):
    text = wp.explain(kernel, *stage)
    verify(program := parse(text))
    assert show(program) == text


def test_a_text_with_its_own_names_and_comments_runs():
    program = parse("""
        program power(x: float64, n: int64):  # Twice the nth power.
            %trips: int64, %power: float64 = loop n, float64(1.0)
                body(%i: int64, %so_far: float64):
                    %next: float64 = call[times] %so_far, x
                    yield True, %next

            %next: float64 = mul %power, 2
            yield %next
        times(a: float64, b: float64):
            %0: float64 = mul a, b
            yield %0
    """)
    verify(program)
    assert interpret(program, [1.5, 3]) == [6.75]


def test_every_attribute_is_read_and_nothing_is_folded():
    text = textwrap.dedent("""\
        program p(x: float64, n: int8):
          %0: int8 = add n, 0
          %1: int32 = tid[2]
          %2: int64 = index[proved] 0, %1, int32(9), 4
          %3: pointer, %4: pointer = shared[3 x 8, int8 at 0, float32 at 4]
          foreach[2, 5, descending, threads]
            body(%5: int64, %6: int64, %7: int64):
          if[rare] True
            else:
              %8: float64 = libm[sin] x
          custom[replay, exact]
          %9: float64 = product[1, 1, 2] x, x, x
          %10: pointer = buffer[buffer0]
          %11: float64 = restore[slot0] null
          %12: float64 = check[fault0] False, x
        buffer0 = buffer 64
        table0 = table in log
        slot0 = slot float64 in table0
        fault0 = report ValueError 'no'""")
    program = parse(text)
    *plain, buffer, slot, fault = (inst.attr for inst in program.block.body)
    assert plain == [
        None,
        2,
        ops.PROVED,
        ops.Storage(3, 8, ((0, int8), (4, float32))),
        ops.IterationSpace((2, 5), descending=True, threads=True),
        ops.Hint.RARE,
        ops.Rules(replay=True, gradient=False, is_exact=True),
        ops.Product(1, 1, 2),
    ]
    assert (buffer.size, slot.type, slot.table.parent) == (64, float64, ops.LOG_ROOT)
    assert fault == ops.Fault(ValueError, "no", stops=False)
    assert program.block.body[2].operands[::3] == [const(int64, 0), const(int64, 4)]
    assert show(program) == text


def test_what_is_non_negative_is_inferred():
    program = parse("""
        program p(n: int32):
          i: int32 = tid[0]
          above: int32 = add i, 1
          below: int32 = add i, -1
          any: int32 = mul i, n
          trips: int64 = loop 3
            body(k: int64):
              narrow: int32 = cast k
              yield True
    """)
    found = {value.name for inst in program.block.walk() for value in inst.results if value.non_negative}
    assert found == {"i", "above", "trips", "narrow"}


def test_an_error_gives_the_line_and_marks_the_place():
    with pytest.raises(ParseError) as raised:
        parse("program p(x: float32):\n  %0: float32 = add x, y")
    assert str(raised.value).splitlines() == [
        "line 2: `y` is not defined here",
        "    %0: float32 = add x, y",
        "                         ^",
    ]


@pytest.mark.parametrize(
    "lines, fact",
    [
        ("%0: float32 = frobnicate x", "no op `frobnicate`"),
        ("%0: float = neg x", "no type `float`"),
        ("%0 = neg x", "expected `:` and a type"),
        ("%0: float32 neg x", "expected `=`"),
        ("%0: float32 = add x x", "expected the end of the line"),
        ("%0: float32 = add x,", "expected an operand"),
        ("x: float32 = neg x", "`x` is defined already"),
        ("inf: float32 = neg x", "`inf` is a constant"),
        ("%0: float32 = neg %0", "`%0` is not defined here"),
        ("if True\n  then:\n    %0: float32 = neg x\nyield %0", "line 5: `%0` is not defined here"),
        ("if True\n  body:", "a block of `if`: then, else"),
        ("if True\n  then:\n  then:", "has a block `then` already"),
        ("if True\n    then:\n  else:", "line 4: the indentation matches"),
        ("barrier\n  barrier", "line 3: this line is indented"),
        ("yield x\nbarrier", "nothing may follow the `yield`"),
        ("yield int8(300)", "300 is not a value of the type int8"),
        ("%0: int32 = tid[0]\n%1: int32 = add %0, 0.5", "0.5 is not a value of the type int32"),
        ("%0: int32 = tid", "`tid` needs an attribute"),
        ("%0: float32 = neg[1] x", "`neg` takes no attribute"),
        ("cast x", "`cast` needs one result"),
        ("foreach[4, upward]", "an integer or one of descending"),
        ("%0: float32 = product[1, 1] x, x", "three sizes"),
        ("%0: float32 = call[missing] x", "no function `missing`"),
        ("%0: pointer = frame[proved]", "no table `proved`"),
        ("print['unclosed] x", "a string in quotes"),
        ("print['\\x'] x", "invalid escape"),
    ],
)
def test_mistakes_in_a_block(lines, fact):
    with pytest.raises(ParseError, match=fact):
        parse("program p(x: float32):\n" + textwrap.indent(lines, "  "))


@pytest.mark.parametrize(
    "text, fact",
    [
        ("  # Only a comment.", "the text is empty"),
        ("kernel p():", "expected `program`"),
        ("program p()", "expected `:`"),
        ("program p():\nf = stop Trouble 'm'", "no exception `Trouble`"),
        ("program p():\nt = table in t", "no table `t`"),
        ("program p():\nlog = buffer 8", "`log` is defined already"),
        ("program p():\nb = 8", "expected `stop`, `report`"),
        ("program p(x: bool):\nf():\n  yield x", "`x` is not defined here"),
    ],
)
def test_mistakes_outside_blocks(text, fact):
    with pytest.raises(ParseError, match=fact):
        parse(text)


def test_a_damaged_text_raises_nothing_but_a_parse_error(program_seed):
    rng, refused = random.Random(program_seed), 0
    text = show(RandomProgram(program_seed).program)[:1500].rpartition("\n")[0]
    for _ in range(60):
        at = rng.randrange(len(text))
        try:
            parse(text[:at] + rng.choice(["", *"[](),:=%#'-.1e \n"]) + text[at + rng.randrange(4) :])
        except ParseError:
            refused += 1
    assert refused > 20


def test_the_verifier_refuses_an_attribute_of_another_op():
    program = parse("program p():\n  %0: int32 = tid[0]")
    program.block.body[0].attr = ops.PROVED
    with pytest.raises(InvalidProgram, match="tid has an attribute of the wrong type"):
        verify(program)
