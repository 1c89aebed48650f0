"""IR that is stored and loaded is the same IR, and digests tell different programs apart."""

import marshal

import pytest

from treadle.errors import Position
from treadle.ir import ops
from treadle.ir.core import Block, Inst, Program, Value
from treadle.ir.encoding import Unencodable, decode, digest_of, encode, encode_program
from treadle.ir.parser import parse
from treadle.ir.printer import show

TEXT = """
    program p(x: pointer, a: float32, n: int64):
      %trips: int64, %sum: float32 = loop n, a
        body(%i: int64, %old: float32):
          %root: pointer = frame[scratch]
          %frame: pointer = frame[table0] %root, %i
          save[slot0] %frame, %old
          save[slot1] %frame, a
          %new: float32 = fma %old, a, -0.0
          yield True, %new
      %at: int64 = index[proved] 0, %trips, n, 4
      store[0] x, null, %at, %sum
    table0 = table in scratch
    slot0 = slot float32 in table0
    slot1 = slot float32 in table0
"""


def test_the_encoding_knows_every_slot():
    assert Value.__slots__ == ("constant", "inst", "name", "non_negative", "type")
    assert Inst.__slots__ == ("attr", "blocks", "op", "operands", "results", "where")
    assert list(vars(Block())) == ["params", "body", "yields"]


def test_a_program_comes_back_with_what_its_text_lacks():
    program = parse(TEXT)
    program.block.body[-1].where = where = Position("file.py", 3, "p", "x[i] = s", 0, 4)
    twin = Program("p", decode(encode_program(program), program.block.params))
    assert show(twin) == show(program)
    loop, index, store = twin.block.body
    assert store.where == where
    assert index.fault is ops.PROVED
    assert loop.blocks[0].params[0].non_negative
    assert encode_program(twin) == encode_program(program)


@pytest.mark.parametrize(
    ("old", "new"),
    [("-0.0", "0.0"), ("save[slot1]", "save[slot0]"), ("%old, a,", "a, %old,"), ("[proved]", ""), ("[0]", "[4]")],
)
def test_any_difference_changes_the_digest(old, new):
    assert digest_of(parse(TEXT)) == digest_of(parse(TEXT)) != digest_of(parse(TEXT.replace(old, new)))


def test_the_types_of_parameters_count():
    text = "program p(x: pointer, a: {}):\n  store[0] x, null, 0, a"
    first, second = (parse(text.format(dtype)) for dtype in ("int32", "float32"))
    assert digest_of(first) != digest_of(second)
    assert encode_program(first) != encode_program(second)


def test_details_know_parameters_by_their_positions():
    programs = [parse(TEXT) for _ in range(8)]
    assert len({digest_of(p, frozenset(p.block.params)) for p in programs}) == 1
    assert len({digest_of(programs[0], frozenset([param])) for param in programs[0].block.params}) == 3


def test_what_means_nothing_elsewhere_is_refused():
    program = parse(TEXT)
    program.block.params = program.block.params[1:]
    with pytest.raises(Unencodable):
        encode_program(program)
    with pytest.raises(Unencodable):
        encode(ops.Callback())


@pytest.mark.parametrize("name", [("os", "system"), ("builtins", "eval"), ("builtins", "memoryview")])
def test_loading_calls_only_records_of_treadle(name):
    entries, *rest = marshal.loads(encode(Position("file.py", 1, "f")))
    entries[0] = (entries[0][0], *name)
    with pytest.raises(Unencodable):
        decode(marshal.dumps((entries, *rest)))
