"""The text of a Python function, held from the moment of its definition, and the names that it can see."""

from __future__ import annotations

import ast
import builtins
import contextlib
import linecache
import os
import re
import sys
import time
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from types import CodeType, NoneType
from typing import Any, TypeGuard, Union, get_args, get_origin

from treadle.errors import CompileError, Position

_IMPORT_TIME = time.time()


class Source:
    """`lazily` is for Treadle's own files, which nobody edits while it runs. `transformers` rewrite the syntax."""

    def __init__(self, python: Callable[..., Any], lazily: bool = False, transformers: Sequence[Any] = ()) -> None:
        self.python = python
        self.code = python.__code__
        self.transformers = transformers
        self.file = self.code.co_filename
        self.may_have_changed = False
        self.defining_locals: dict[str, Any] = {}
        self.static_values: dict[ast.AST, Any] = {}
        if lazily:
            return
        self._read_now()
        self.defining_locals = locals_named_by(python.__annotations__.values(), self.code)
        self._evaluate_static_expressions()

    @cached_property
    def lines(self) -> list[str]:
        return linecache.getlines(self.file, self.python.__globals__)

    @cached_property
    def tree(self) -> ast.FunctionDef:
        tree = self._as_written()
        for transformer in self.transformers:
            tree = _copied(ast.fix_missing_locations(transformer.visit(_copied(tree))))
        return tree

    def _as_written(self) -> ast.FunctionDef:
        name = self.code.co_name
        where = [Position(self.file, self.code.co_firstlineno, name)]
        text = "".join(self.lines)
        if name == "<lambda>":
            candidates = _lambdas(text, self.code)
            if len(candidates) > 1:
                raise CompileError("cannot tell this lambda from another on its line", "Use `def`.", where)
            tree = candidates[0] if candidates else None
        else:
            tree = _definitions(text).get((name, self.code.co_firstlineno))
        if tree is None or (self.may_have_changed and not self._was_compiled_from(text, tree)):
            # Python gives the text of `python -c` for all code that is called "<string>", that from `exec` too.
            if not self.lines or self.file == "<string>":
                advice = "Python keeps no source for code from `exec` or standard input: put the function in a file."
                raise CompileError(f"cannot find the source of `{name}`", advice, where)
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
        """Evaluate each `static(...)` that needs no local variable now, while a factory's variables are as meant."""
        names = self.names()
        mentioned = (*self.code.co_names, *self.code.co_freevars)
        aliases = {name for name in mentioned if name == "static" or _is_static(names.get(name))}
        if not aliases:
            return
        try:
            pending: list[ast.AST] = [*reversed(self.tree.body)]
        except CompileError:
            return
        namespace = dict(names)
        own = {*self.code.co_varnames, *self.code.co_cellvars}
        while pending:
            node = pending.pop()
            if _calls_one_of(node, aliases) and own.isdisjoint(names_in(node)):
                with contextlib.suppress(Exception):  # It is tried again, and reported, when the kernel is compiled.
                    self.static_values[node] = self.evaluate(node.args[0], namespace)
            else:
                pending += reversed(list(ast.iter_child_nodes(node)))

    def evaluate(self, node: ast.expr, names: dict[str, Any]) -> Any:
        return eval(compile(ast.Expression(node), self.file, "eval"), names)


def names_in(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _is_static(thing: Any) -> bool:
    return callable(thing) and getattr(thing, "__name__", None) == "static"


def _calls_one_of(node: ast.AST, names: set[str]) -> TypeGuard[ast.Call]:
    if not isinstance(node, ast.Call) or len(node.args) != 1:
        return False
    return getattr(node.func, "attr", getattr(node.func, "id", None)) in names


def evaluate_annotation(annotation: Any, names: Callable[[], Mapping[str, Any]]) -> Any:
    if isinstance(annotation, str):
        try:
            annotation = eval(annotation, {}, names())
        except Exception as error:
            raise CompileError(f"cannot evaluate the annotation `{annotation}`: {error}") from None
    # Any array may be None, so `array[float] | None` says nothing more than `array[float]`.
    options = [option for option in get_args(annotation) if option is not NoneType]
    is_optional = get_origin(annotation) is Union and len(options) == 1
    return options[0] if is_optional and hasattr(options[0], "ndim") else annotation


def locals_named_by(annotations: Iterable[Any], code: CodeType) -> dict[str, Any]:
    """The variables of the running function that defines `code`, as far as postponed annotations name them."""
    words = set(re.findall(r"\w+", " ".join(text for text in annotations if isinstance(text, str))))
    frame: Any = sys._getframe(1) if words else None
    while frame and not any(constant is code for constant in frame.f_code.co_consts):
        frame = frame.f_back
    if frame is None or frame.f_locals is frame.f_globals:
        return {}
    return {name: value for name, value in frame.f_locals.items() if name in words}


def _copied(node: Any) -> Any:
    """A copy of some syntax in which no node appears twice."""
    if isinstance(node, list):
        return list(map(_copied, node))
    if not isinstance(node, ast.AST):
        return node
    return ast.copy_location(type(node)(**{name: _copied(part) for name, part in ast.iter_fields(node)}), node)


@lru_cache(maxsize=64)
def _parsed(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:
        return ast.Module([], [])


@lru_cache(maxsize=64)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    """The functions in a file, by name and first line."""
    found = {}
    pending: list[Any] = list(_parsed(text).body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef):
            found[node.name, min([node.lineno, *(part.lineno for part in node.decorator_list)])] = node
        for field in ("body", "orelse", "handlers", "finalbody", "cases"):
            pending += getattr(node, field, ())
    return found


def _lambdas(text: str, code: CodeType) -> list[ast.FunctionDef]:
    """The lambdas in a file that `code` may have come from, each written as a function."""
    found = [n for n in ast.walk(_parsed(text)) if isinstance(n, ast.Lambda) and n.lineno == code.co_firstlineno]
    if len(found) > 1 and hasattr(code, "co_positions"):  # Python 3.10 keeps no columns.
        starts = {(line, start) for line, _, start, end in code.co_positions() if line and end and start is not None}
        found = [node for node in found if all(_contains(node.body, *start) for start in starts)][-1:]
    functions = []
    for node in found:
        function: Any = ast.parse("def _(): pass").body[0]
        function.args = node.args
        function.body = [ast.copy_location(ast.Return(node.body), node.body)]
        functions.append(ast.copy_location(function, node))
    return functions


def _contains(node: Any, line: int, column: int) -> bool:
    return bool((node.lineno, node.col_offset) <= (line, column) < (node.end_lineno, node.end_col_offset))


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
