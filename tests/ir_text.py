"""Tests of passes, written as IR in and IR out. The syntax is described in `treadle.ir.parser`."""

from types import SimpleNamespace

from treadle.ir.parser import parse
from treadle.ir.printer import show
from treadle.ir.verifier import verify


def read(text):
    """A verified program, and its named values as attributes."""
    verify(program := parse(text))
    blocks = [program.block, *(block for inst in program.block.walk() for block in inst.blocks)]
    values = [value for block in blocks for value in block.params]
    values += [value for inst in program.block.walk() for value in inst.results]
    return program, SimpleNamespace(**{value.name: value for value in values if value.name})


def names(values):
    return {value.name for value in values}


def assert_is(program, expected):
    """How the text spells its `%` values and its definitions does not matter."""
    verify(program)
    assert show(program) == show(parse(expected))


def assert_becomes(run, before, after):
    assert_is(run(read(before)[0]), after)


def assert_unchanged(run, text):
    assert_becomes(run, text, text)
