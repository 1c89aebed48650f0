"""The text of a Python function, held from the moment of its definition, and the names that it can see."""

from __future__ import annotations

import ast
import builtins
import contextlib
import linecache
import os
import sys
import time
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any

from treadle.errors import CompileError, Position

_IMPORT_TIME = time.time()


class Source:
    """`lazily` is for Treadle's own files, which nobody edits while it runs."""

    def __init__(self, python: Callable[..., Any], lazily: bool = False) -> None:
        self.python, self.code = python, python.__code__
        self.file = self.code.co_filename
        self.may_have_changed = False
        self.defining_locals: dict[str, Any] = {}
        self.static_values: dict[ast.AST, Any] = {}
        if lazily:
            return
        self._read_now()
        if any(isinstance(annotation, str) for annotation in python.__annotations__.values()):
            self.defining_locals = locals_around(self.code)
        if "static" in self.code.co_names:
            self._evaluate_static_expressions()

    @cached_property
    def lines(self) -> list[str]:
        return linecache.getlines(self.file, self.python.__globals__)

    @cached_property
    def tree(self) -> ast.FunctionDef:
        name = self.code.co_name
        where = [Position(self.file, self.code.co_firstlineno, name)]
        if not self.lines:
            advice = "Python keeps no source for code from `exec` or standard input: put the function in a file."
            raise CompileError(f"cannot find the source of `{name}`", advice, where)
        text = "".join(self.lines)
        tree = _definitions(text).get((name, self.code.co_firstlineno))
        if tree is None or (self.may_have_changed and not self._was_compiled_from(text, tree)):
            if name == "<lambda>":
                raise CompileError("a lambda is not supported as a kernel or a function", "Use `def`.", where)
            fact = f"the source of `{name}` is not in {self.file}, or has changed since Python read it"
            raise CompileError(fact, "Import the module again.", where)
        return tree

    def names(self) -> ChainMap[str, Any]:
        """The variables around the function, as they are now."""
        cells = {}
        for name, cell in zip(self.code.co_freevars, self.python.__closure__ or ()):
            with contextlib.suppress(ValueError):
                cells[name] = cell.cell_contents
        return ChainMap(cells, self.python.__globals__, vars(builtins))

    def annotation_names(self) -> Mapping[str, Any]:
        return self.names().new_child(self.defining_locals)

    def position(self, node: Any) -> Position:
        end = node.end_col_offset if node.end_lineno == node.lineno else 0
        return Position(self.file, node.lineno, self.code.co_name, self.lines[node.lineno - 1], node.col_offset, end)

    def _read_now(self) -> None:
        linecache.checkcache(self.file)
        if not self.lines and self.file == "<string>" and "-c" in sys.orig_argv[:-1]:
            self.lines = sys.orig_argv[sys.orig_argv.index("-c") + 1].splitlines(keepends=True)
            self.may_have_changed = True
        with contextlib.suppress(OSError):
            self.may_have_changed = os.stat(self.file).st_mtime > _IMPORT_TIME

    def _was_compiled_from(self, text: str, tree: ast.FunctionDef) -> bool:
        if any(isinstance(node, ast.Assert) for node in ast.walk(tree)):
            return True  # Test runners rewrite assertions, so the code would differ anyway.
        return any(_fingerprint(code) == _fingerprint(self.code) for code in _nested_code(_compiled(text)))

    def _evaluate_static_expressions(self) -> None:
        """Evaluate each `static(...)` that needs no local variable now, while a factory's variables have their values."""
        try:
            calls = [node for node in ast.walk(self.tree) if is_static_call(node)]
        except CompileError:
            return
        names, own = dict(self.names()), {*self.code.co_varnames, *self.code.co_cellvars}
        for call in calls:
            if not any(isinstance(node, ast.Name) and node.id in own for node in ast.walk(call)):
                with contextlib.suppress(Exception):  # It is tried again, and reported, when the kernel is compiled.
                    self.static_values[call] = self.evaluate(call.args[0], names)  # type: ignore[attr-defined]

    def evaluate(self, node: ast.expr, names: dict[str, Any]) -> Any:
        return eval(compile(ast.Expression(node), self.file, "eval"), names)


def is_static_call(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or len(node.args) != 1:
        return False
    return getattr(node.func, "attr", getattr(node.func, "id", None)) == "static"


def evaluate_annotation(annotation: Any, names: Callable[[], Mapping[str, Any]]) -> Any:
    if not isinstance(annotation, str):
        return annotation
    try:
        return eval(annotation, {}, names())
    except Exception as error:
        raise CompileError(f"cannot evaluate the annotation `{annotation}`: {error}") from None


def locals_around(code: CodeType) -> dict[str, Any]:
    """The local variables of the running function that defines `code`. Postponed annotations may name them."""
    frame: Any = sys._getframe(1)
    while frame and not any(constant is code for constant in frame.f_code.co_consts):
        frame = frame.f_back
    return dict(frame.f_locals) if frame and frame.f_locals is not frame.f_globals else {}


@lru_cache(maxsize=64)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    """The functions in a file, by name and first line."""
    found = {}
    with contextlib.suppress(SyntaxError):
        pending: list[Any] = list(ast.parse(text).body)
        while pending:
            node = pending.pop()
            if isinstance(node, ast.FunctionDef):
                found[node.name, min([node.lineno, *(part.lineno for part in node.decorator_list)])] = node
            for field in ("body", "orelse", "handlers", "finalbody", "cases"):
                pending += getattr(node, field, ())
    return found


@lru_cache(maxsize=8)
def _compiled(text: str) -> CodeType:
    code: CodeType = compile(text, "", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return code


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_code(constant)


def _fingerprint(code: CodeType) -> tuple[Any, ...]:
    constants = [repr(constant) for constant in code.co_consts if not isinstance(constant, CodeType)]
    return code.co_name, code.co_firstlineno, code.co_code, code.co_names, constants
