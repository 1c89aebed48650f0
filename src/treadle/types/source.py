"""The text of a Python function, held from the moment of its definition, and the names that it can see."""

from __future__ import annotations

import ast
import builtins
import contextlib
import hashlib
import linecache
import os
import re
import sys
import time
from bisect import bisect, bisect_left
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import cached_property, lru_cache
from types import CodeType, NoneType
from typing import Any, TypeGuard, Union, get_args, get_origin

from treadle.errors import CompileError, Position

Span = tuple[int, int, int, int]
"""The first line and column of some syntax, and the last."""

_IMPORT_TIME = time.time()
_FIRST_WORD = re.compile(r"([ \t]*)[@\w]")
_digests: dict[str, tuple[list[str], bytes]] = {}


class Source:
    """`lazily` is for Treadle's own files, which nobody edits while it runs. `transformers` rewrite the syntax."""

    def __init__(self, python: Callable[..., Any], lazily: bool = False, transformers: Sequence[Any] = ()) -> None:
        self.python = python
        self.code = python.__code__
        self.transformers = transformers
        self.file = self.code.co_filename
        self.may_have_changed = False
        self.defining_locals: dict[str, Any] = {}
        self.static_values: dict[ast.Call, Any] = {}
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
        if name == "<lambda>":
            candidates = _lambdas("".join(self.lines), self.code)
            if len(candidates) > 1:
                raise CompileError("cannot tell this lambda from another on its line", "Use `def`.", where)
            tree = candidates[0] if candidates else None
        else:
            key = name, self.code.co_firstlineno
            tree = _parsed_alone(_lines_of_definition(self.lines, key[1]), *key)
            tree = tree or _definitions("".join(self.lines)).get(key)
        if tree is None or (self.may_have_changed and not self._was_compiled_from("".join(self.lines), tree)):
            # Python gives the text of `python -c` for all code that is called "<string>", that from `exec` too.
            if not self.lines or self.file == "<string>":
                advice = "Python keeps no source for code from `exec` or standard input: put the function in a file."
                raise CompileError(f"cannot find the source of `{name}`", advice, where)
            fact = f"the source of `{name}` is not in {self.file}, or has changed since Python read it"
            raise CompileError(fact, "Import the module again.", where)
        return tree

    def origin(self) -> tuple[Any, ...]:
        """What determines the syntax and its positions. Finding it mostly needs no parsing."""
        known = _digests.get(self.file)
        if known is None or known[0] is not self.lines:
            text = "".join(self.lines).encode(errors="surrogatepass")
            known = _digests[self.file] = self.lines, hashlib.sha256(text).digest()
        if self.may_have_changed or not self.lines:
            self._as_written()  # It raises if the text is not that of the code.
        is_special = self.transformers or self.code.co_name == "<lambda>"
        syntax = ast.dump(self.tree, include_attributes=True) if is_special else None
        return self.file, known[1], self.code.co_name, self.code.co_firstlineno, syntax

    def names(self) -> ChainMap[str, Any]:
        """The variables around the function, as they are now."""
        cells = {}
        for name, cell in zip(self.code.co_freevars, self.python.__closure__ or ()):
            with contextlib.suppress(ValueError):
                cells[name] = cell.cell_contents
        return ChainMap(cells, self.python.__globals__, vars(builtins))

    @property
    def local_names(self) -> tuple[str, ...]:
        return self.code.co_varnames + self.code.co_cellvars

    @cached_property
    def dotted_names(self) -> list[tuple[str, ...]]:
        """Those that the body reads from around it, outside the expressions that have `static_values`."""
        return self.dotted_names_outside(lambda _: False)

    def dotted_names_outside(self, is_skipped: Callable[[ast.Call], bool]) -> list[tuple[str, ...]]:
        """The same, but for the arguments of some more calls."""
        found = []
        pending: list[Any] = list(self.tree.body)
        while pending:
            node = pending.pop()
            cls = type(node)
            if cls is list:
                pending += node
            elif cls in (ast.Name, ast.Attribute) and (path := dotted_name(node)):
                found.append(path)
            elif cls is ast.Call and (node in self.static_values or is_skipped(node)):
                pending += [] if node in self.static_values else [node.func]
            elif isinstance(node, ast.AST):
                for field in node._fields:
                    pending.append(getattr(node, field, None))
        own = set(self.local_names)
        return [path for path in dict.fromkeys(found) if path[0] not in own]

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
        mentioned = {*self.code.co_names, *self.code.co_freevars}
        around = (name for name in among(names, mentioned) if _is_static(names[name]))
        if not (aliases := frozenset(mentioned & {"static"}).union(around)):
            return
        try:
            tree = self.tree
        except CompileError:
            return
        lines = None if self.transformers else self.lines[tree.lineno - 1 : tree.end_lineno]
        namespace = {name: value for scope in reversed(names.maps) for name, value in scope.items()}
        for call in _static_calls(tree, aliases, set(self.local_names), lines):
            with contextlib.suppress(Exception):  # It is tried again, and reported, when the kernel is compiled.
                self.static_values[call] = self.evaluate(call.args[0], namespace)

    def evaluate(self, node: ast.expr, names: dict[str, Any]) -> Any:
        return eval(compile(ast.Expression(node), self.file, "eval"), names)

    def expression_at(self, span: Span) -> ast.expr:
        first, start, last, end = span
        lines = [line.encode() for line in self.lines[first - 1 : last]]
        lines[-1] = lines[-1][:end]
        text = b"".join(lines)[start:].decode()
        return ast.parse("\n" * (first - 1) + f"({text})", mode="eval").body


def among(names: ChainMap[str, Any], wanted: Set[str]) -> list[str]:
    return sorted({name for scope in names.maps for name in scope.keys() & wanted})


def dotted_name(node: ast.AST) -> tuple[str, ...]:
    """The parts of `a.b.c`, or none for any other syntax."""
    attributes = []
    while type(node) is ast.Attribute:
        attributes.append(node.attr)
        node = node.value
    return (node.id, *reversed(attributes)) if type(node) is ast.Name else ()


def names_in(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _static_calls(
    tree: ast.FunctionDef, aliases: Set[str], own: Set[str], lines: list[str] | None
) -> Iterator[ast.Call]:
    """The outermost that name no local variable. The function's `lines` tell which parts need no search."""
    marked = [n for n, line in enumerate(lines or (), tree.lineno) if not line.isascii() or _has_one_of(line, aliases)]
    pending: list[Any] = [*reversed(tree.body)]
    while pending:
        node = pending.pop()
        if lines and hasattr(node, "lineno") and bisect_left(marked, node.lineno) == bisect(marked, node.end_lineno):
            continue
        if _calls_one_of(node, aliases) and own.isdisjoint(names_in(node)):
            yield node
        else:
            pending += reversed(list(ast.iter_child_nodes(node)))


def _has_one_of(line: str, words: Set[str]) -> bool:
    return any(map(line.__contains__, words))


def _is_static(thing: Any) -> bool:
    return callable(thing) and getattr(thing, "__name__", None) == "static"


def _calls_one_of(node: ast.AST, names: Set[str]) -> TypeGuard[ast.Call]:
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


def _lines_of_definition(lines: list[str], first: int) -> str:
    """The text up to the next statement that is not indented more, as far as that can be told without parsing."""
    if not (heading := _FIRST_WORD.match("".join(lines[first - 1 : first]))):
        return ""
    indent = heading[1]
    deeper, openings = (f"{indent} ", f"{indent}\t"), (f"{indent}def ", f"{indent}def\t")
    has_begun = False
    for end in range(first - 1, len(lines)):
        line = lines[end]
        if not has_begun:
            has_begun = line.startswith(openings)
        elif not line.startswith(deeper) and (word := _FIRST_WORD.match(line)):
            return "".join(lines[first - 1 : end]) if indent.startswith(word[1]) else ""
    return "".join(lines[first - 1 :])


@lru_cache(maxsize=1024)
def _parsed_alone(text: str, name: str, first: int) -> ast.FunctionDef | None:
    """A large file takes long to parse, and most of it is seldom needed. A cut in the wrong place is a syntax error."""
    is_nested = text[:1].isspace()
    try:
        found: Any = ast.parse("\n" * (first - 1 - is_nested) + "if 1:\n" * is_nested + text)
        found = found.body[0].body[0] if is_nested else found.body[0]
    except (SyntaxError, IndexError):
        return None
    return found if isinstance(found, ast.FunctionDef) and (found.name, _first_line(found)) == (name, first) else None


def _first_line(node: ast.FunctionDef) -> int:
    return min([node.lineno, *(part.lineno for part in node.decorator_list)])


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
            found[node.name, _first_line(node)] = node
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
