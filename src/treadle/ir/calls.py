"""Calls to large functions. Copying one in at every call would make compile time grow with the calls times its size."""

from collections import Counter
from collections.abc import Callable
from weakref import WeakKeyDictionary

from treadle.ir import ops
from treadle.ir.builder import Builder, Values
from treadle.ir.core import Block, Effect, Inst, Program, Value
from treadle.ir.rewriter import Rewriter

MIN_CALLED_SIZE = 120
MAX_COPIED_SIZE = 2_000
"""The instructions that all the copies of one function may add to a program."""

_sizes: WeakKeyDictionary[Block, int] = WeakKeyDictionary()


def call(builder: Builder, function: Block, arguments: Values) -> Values:
    """Copy a function in, unless it is large and only computes. Then `inline_calls` decides, once it can count."""
    size = _size_if_pure(function)
    if size < max(MIN_CALLED_SIZE, 3 * (len(function.params) + len(function.yields))):
        return Rewriter(builder).inline(function, arguments)
    return builder.append(ops.CALL, arguments, [Value(value.type) for value in function.yields], function)


def called(block: Block) -> list[Block]:
    """The functions that a block calls, directly or not, each after one of its callers."""
    found = [block]
    for caller in found:
        found += dict.fromkeys(inst.attr for inst in caller.walk() if inst.op is ops.CALL and inst.attr not in found)
    return found[1:]


def transform_called(program: Program, transform: Callable[[Program], Program]) -> Program:
    """Make the program's calls, in place, call transformed copies of their functions."""
    copies: dict[Block, Block] = {}

    def redirect(block: Block) -> Block:
        for inst in block.walk():
            if inst.op is ops.CALL:
                if inst.attr not in copies:
                    copies[inst.attr] = redirect(transform(Program("function", inst.attr)).block)
                inst.attr = copies[inst.attr]
        return block

    redirect(program.block)
    return program


def inline_calls(program: Program, limit: float = MAX_COPIED_SIZE) -> Program:
    """Copy in each function whose copies, beyond the first, stay within `limit` instructions."""
    callers = Counter(inst.attr for inst in program.block.walk() if inst.op is ops.CALL)
    chosen = {function for function, count in callers.items() if (count - 1) * _size_if_pure(function) <= limit}
    return inline_calls(_Inliner(chosen).run(program), limit) if chosen else program


class _Inliner(Rewriter):
    def __init__(self, chosen: set[Block]) -> None:
        super().__init__()
        self.chosen = chosen

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst.op is ops.CALL and inst.attr in self.chosen:
            return Rewriter(self.builder).inline(inst.attr, operands)
        return super().rewrite(inst, operands)


def _size_if_pure(function: Block) -> int:
    """Its instructions with those of the functions that it calls, or 0 if it loops, can fail or touches memory."""
    if function not in _sizes:
        insts = list(function.walk())
        barred = (ops.LOOP, ops.CUSTOM, ops.GRADIENT, ops.TID, ops.LANE, ops.ABSENT, ops.GRAD_OF)
        is_pure = all(i.op is ops.CALL or (i.op.effect is Effect.NONE and i.op not in barred) for i in insts)
        _sizes[function] = sum(_size_if_pure(i.attr) if i.op is ops.CALL else 1 for i in insts) * is_pure
    return _sizes[function]
