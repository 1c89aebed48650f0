"""Run-time loops: finding the variables that a loop carries from one iteration to the next."""

import ast
from collections.abc import Callable

from treadle.errors import CompileError
from treadle.frontend.objects import Range, Tree, describe, leaves, rebuild, scalar, structure
from treadle.frontend.scope import BROKE, EXITS, RESULT, RETURNED, Conflict, Scope, Variables, placeholder, set_flag
from treadle.ir import ops
from treadle.ir.builder import Builder, loop_parameters
from treadle.ir.core import FALSE, TRUE, Block, Value
from treadle.ir.expr import Expr
from treadle.types.scalars import int64, pointer


def trip_limit(builder: Builder, bounds: Range) -> Value:
    """How many numbers a range has. The result is not positive if it has none."""
    start, stop, step = (Expr(builder, bound).cast(int64) for bound in (bounds.start, bounds.stop, bounds.step))
    return ((stop - start + (step + (step < 0).where(step.like(1), -1))) / step).value


def run_loop(scope: Scope, node: ast.stmt, limit: Value, step: Callable[[Value], None], *hidden: str) -> None:
    """Emit a loop whose body `step` lowers, given the number of the iteration. That may assign `hidden` variables."""
    names = _assigned(node, scope.variables) | {*hidden}
    stale = {name for name in names if isinstance(scope.variables.get(name), Conflict)}
    before = {name: value for name, value in scope.variables.items() if name.lstrip("?") not in stale}
    while True:
        carried = {name: value for name, value in before.items() if name.lstrip("?") in names}
        reads = len(scope.doubtful_reads)
        block, ending = _lower_body(scope, node, before, carried, step)
        # A call that takes a reference changes a variable in a way that the syntax does not show.
        missed = {
            name
            for name in before
            if name[0] not in "$?" and name not in names and _changed(before[name], ending.get(name))
        }
        # What the loop is the first to assign, and only on some paths, a later iteration may still read.
        lasting = {
            name: value
            for name, value in scope.doubtful_reads[reads:]
            if name not in before
            and structure(ending.get(name)) == structure(value)
            and not _holds_buffer_of(block, value)
        }
        if not missed and not lasting:
            break
        names |= missed | lasting.keys()
        for name, value in lasting.items():
            before |= {name: placeholder(value), set_flag(name): scalar(FALSE)}
    scope.focus(node)

    final = {name: ending.get(name, scalar(TRUE) if name[0] == "?" else value) for name, value in carried.items()}
    for name, value in list(carried.items()):
        if structure(final[name]) != structure(value):
            change = f"from {describe(value)} to {describe(final[name])}"
            raise CompileError(getattr(final[name], "message", f"the type of `{name}` changes in this loop, {change}"))
        if _holds_buffer_of(block, final[name]):
            fact = f"`{name}` keeps a local array past the iteration that made it, but the next one reuses its memory"
            raise CompileError(fact, "Make the array before the loop, and copy its elements.")
    params = list(block.params)
    with scope.builder.resumed(block):
        for name in ending:
            if name in (RETURNED, RESULT) or (
                name[0] not in "$?" and name not in before and scope.is_read_after(name, node)
            ):
                params += _carry_out(scope.builder, name, ending, carried, final)
        go_on = scope.builder.apply(ops.NOT, ending[BROKE].leaves[0])
    block.params = params
    block.yields = [go_on, *leaves(tuple(final.values()))]
    results = iter(scope.builder.close_loop(limit, leaves(tuple(carried.values())), block)[1:])
    scope.variables = before | {name: rebuild(structure(value), results) for name, value in carried.items()}


def _lower_body(
    scope: Scope, node: ast.stmt, before: Variables, carried: Variables, step: Callable[[Value], None]
) -> tuple[Block, Variables]:
    with scope.builder.nested(loop_parameters(leaves(tuple(carried.values())))) as block:
        params = iter(block.params[1:])
        scope.variables = before | {name: rebuild(structure(value), params) for name, value in carried.items()}
        scope.variables |= dict.fromkeys(EXITS, scalar(FALSE))
        scope.loops.append(node)
        step(block.params[0])
        scope.loops.pop()
    return block, scope.variables


def _carry_out(builder: Builder, name: str, ending: Variables, carried: Variables, final: Variables) -> list[Value]:
    """Carry a variable that the loop is the first to assign, and return the parameters that this adds."""
    value = ending[name]
    if name == RETURNED and value.leaves[0] is FALSE:
        return []
    carried[name] = placeholder(value)
    final[name] = value
    params = [Value(leaf.type) for leaf in leaves(value)]
    if name[0] == "$":
        return params
    flag = set_flag(name)
    was_set = Value(TRUE.type)
    is_set = ending.get(flag, scalar(TRUE)).leaves[0]
    kept = (builder.apply(ops.SELECT, is_set, new, old) for new, old in zip(leaves(value), params))
    final[name] = rebuild(structure(value), kept)
    carried[flag], final[flag] = scalar(FALSE), scalar(builder.apply(ops.OR, is_set, was_set))
    return [*params, was_set]


def _holds_buffer_of(block: Block, value: object) -> bool:
    """Whether a value may point to a local array that is made in a block."""
    pending = [leaf for leaf in leaves(value) if leaf.type is pointer]
    seen = set()
    inside = set(block.walk()) if pending else set()
    while pending:
        inst = pending.pop().inst
        if inst is not None and inst in inside and inst not in seen:
            if inst.op is ops.BUFFER:
                return True
            seen.add(inst)
            sources = [*inst.operands, *(leaf for inner in inst.blocks for leaf in inner.yields)]
            pending += [leaf for leaf in sources if leaf.type is pointer]
    return False


def _changed(old: object, new: object) -> bool:
    return new is not None and old is not new and leaves(old) != leaves(new)


def _assigned(node: ast.stmt, variables: Variables) -> set[str]:
    """The variables that a statement may assign, in whole or in part."""
    names = set()
    for part in ast.walk(node):
        if isinstance(getattr(part, "ctx", None), ast.Store):
            root = part
            while isinstance(root, ast.Attribute | ast.Subscript):
                root = root.value
            value = variables.get(getattr(root, "id", ""))
            if isinstance(root, ast.Name) and (
                root is part or (isinstance(value, Tree) and isinstance(value.type, type))
            ):
                names.add(root.id)
    return names
