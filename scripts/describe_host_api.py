"""Write the reference page of what a program calls from Python, from its signatures and docstrings."""

import ast
import enum
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import treadle
from treadle import geometry, textures, tiles, volumes

PAGE = Path(__file__).resolve().parent.parent / "docs/host-api.md"
PREFACE = """# Host API

What a program calls from Python, after `import treadle as wp`. [Builtins](builtins.md) has the types, and the functions
that kernels call. `python scripts/describe_host_api.py` makes this page from the docstrings.
"""
SECTIONS = {
    "Arrays": r"api\.(array|creation|indexed|mapping|transfers)|types\.scalars",
    "Kernels and modules": (
        r"kernels\.\w+|api\.(explain|modules)|types\.(functions|generics|structs)|native|build|aliases"
    ),
    "Launches": r"api\.launching|tiles\.api",
    "Whole functions": r"functions\.(custom|differentiation|staging)",
    "Tapes": r"api\.tape",
    "Graphs": r"api\.graphs",
    "Devices and streams": r"api\.(devices|streams)|devices\.device",
    "Timing": r"api\.timer|profiling",
    "Geometry": r"geometry\.\w+",
    "Textures": r"textures(\.\w+)?",
    "Volumes": r"volumes\.volume",
    "PyTorch, JAX and DLPack": r"interop\.\w+",
    "Errors": r"errors|frontend\.objects",
    "Settings": r"config",
}
"""The title for the names of `treadle` that some modules define."""
PACKAGES = {
    "Derivatives": "autograd",
    "Optimisers": "optim",
    "Sparse matrices": "sparse",
    "Linear solvers": "optim.linear",
    "Whole arrays": "utils",
    "Rendering": "render",
}
KERNEL_SIDE = re.compile(r"treadle(\.library\..*|\.geometry\.queries\..*)?")
INTERNAL_BASES = {"MemorySpace", "Picklable", "PicklableCode", "Processor"}
INTERNAL_MEMBERS = {
    "Device": {"borrow", "default_stream", "order", "ordinal_at", "pin", "use_stream"},
    "Event": {"milliseconds_until"},
    "Function": {"call_from_python"},
    "Kernel": {"compiled", "compiled_for", "forget_code", "instance", "option", "takes"},
    "Stream": {"leave"},
}
"""What the runtime's layers call on each other."""


def is_for_host(value: Any) -> bool:
    if not (inspect.isfunction(value) or inspect.isclass(value)) or not value.__module__.startswith("treadle"):
        return False
    is_scalar_type = inspect.isclass(value) and value.__module__ == "treadle.types.scalars"
    return not is_scalar_type and not KERNEL_SIDE.fullmatch(value.__module__)


def section_of(value: Any) -> str:
    for title, modules in SECTIONS.items():
        if re.search(rf"\.({modules})$", value.__module__):
            return title
    raise ValueError(f"no section takes `{value.__name__}` of {value.__module__}: add one to SECTIONS")


def names_by_section() -> dict[str, dict[str, Any]]:
    sections: dict[str, dict[str, Any]] = {title: {} for title in [*SECTIONS, *PACKAGES]}
    exported = {name: getattr(treadle, name) for name in treadle.__all__}
    for package in (treadle, geometry, textures, tiles, volumes):
        for name, value in list((exported if package is treadle else vars(package)).items()):
            if not name.startswith("_") and is_for_host(value):
                prefix = "wp" if getattr(treadle, name, None) is value else f"wp.{package.__name__.split('.')[-1]}"
                sections[section_of(value)][f"{prefix}.{name}"] = value
    for title, name in PACKAGES.items():
        package = import_module(f"treadle.{name}")
        exported = {f"wp.{name}.{member}": getattr(package, member) for member in package.__all__}
        sections[title] = {path: value for path, value in exported.items() if is_for_host(value)}
    return sections


def spell_default(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    text = getattr(value, "__name__", None) or repr(value)
    return "..." if text.startswith("<") else text


def spell_parameters(function: Any, is_method: bool) -> str:
    """Annotations are left out: many are `Any`, or names that only the source knows."""
    parts: list[str] = []
    for parameter in list(inspect.signature(function).parameters.values())[is_method:]:
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if parameter.kind is parameter.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        default = "" if parameter.default is parameter.empty else f"={spell_default(parameter.default)}"
        parts.append(f"{stars}{parameter.name}{default}")
    return f"({', '.join(parts)})"


def as_markdown(docstring: str | None) -> str:
    return inspect.cleandoc(docstring or "").replace("``", "`")


def own_docstring(value: Any) -> str:
    """Some versions of Python give an enumeration one that says nothing."""
    docstring = as_markdown(value.__doc__)
    return "" if docstring == "An enumeration." else docstring


def members(cls: type) -> Iterator[tuple[str, str]]:
    """The heading and the docstring of each public method and property."""
    seen = set(INTERNAL_MEMBERS.get(cls.__name__, ()))
    for base in cls.__mro__:
        if not base.__module__.startswith("treadle") or base.__name__ in INTERNAL_BASES:
            continue
        for name, member in vars(base).items():
            is_property = isinstance(member, property | cached_property)
            function = getattr(member, "__func__", member)
            if name.startswith("_") or name in seen or not (is_property or inspect.isfunction(function)):
                continue
            seen.add(name)
            parameters = "" if is_property else spell_parameters(function, not isinstance(member, staticmethod))
            yield name + parameters, as_markdown(inspect.getdoc(getattr(cls, name)))


def entry(heading: str, signature: str, *paragraphs: str) -> str:
    return "\n\n".join(filter(None, [f"### {heading}", f"```text\n{heading}{signature}\n```", *paragraphs])) + "\n"


def describe(names: list[str], value: Any) -> str:
    name, *aliases = sorted(names, key=lambda name: not name.endswith(f".{value.__name__}"))
    also = f"Also named {', '.join(f'`{alias}`' for alias in aliases)}." if aliases else ""
    if inspect.isfunction(value):
        return entry(name, spell_parameters(value, False), own_docstring(value), also)
    if issubclass(value, enum.Enum):
        return entry(name, f": {' | '.join(value.__members__)}", own_docstring(value), also)
    has_constructor = inspect.isfunction(value.__init__) and value.__init__.__module__.startswith("treadle")
    signature = spell_parameters(value.__init__, True) if has_constructor else ""
    constructor = as_markdown(value.__init__.__doc__) if has_constructor else ""
    listed = [f"- `{heading}`" + (text and f": {' '.join(text.split())}") for heading, text in sorted(members(value))]
    return entry(name, signature, own_docstring(value), constructor, also, "\n".join(listed))


def syntax_of(module: str) -> list[ast.stmt]:
    return ast.parse((Path(treadle.__file__).parent / module).read_text(encoding="utf-8")).body


def settings() -> Iterator[str]:
    """Those with a docstring. The others have no effect."""
    for node, following in pairwise(syntax_of("config.py")):
        if isinstance(node, ast.AnnAssign) and node.value and isinstance(following, ast.Expr):
            name = f"wp.config.{ast.unparse(node.target)}"
            yield entry(name, f" = {ast.unparse(node.value)}", as_markdown(ast.literal_eval(following.value)))


def collectives() -> Iterator[str]:
    """They are read from the source, since importing them needs MPI, and starts it."""
    [exported] = [node.value for node in syntax_of("distributed/__init__.py") if isinstance(node, ast.Assign)]
    functions = {
        node.name: node for node in syntax_of("distributed/operations.py") if isinstance(node, ast.FunctionDef)
    }
    for name in ast.literal_eval(exported):
        function = functions[name]
        for argument in ast.walk(function.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        yield entry(
            f"wp.distributed.{name}", f"({ast.unparse(function.args)})", as_markdown(ast.get_docstring(function))
        )


def reference_page() -> str:
    parts = [PREFACE]
    for title, named in names_by_section().items():
        parts.append(f"## {title}\n")
        names = defaultdict(list)
        for name in sorted(named, key=lambda name: (name.lower(), name)):
            names[named[name]].append(name)
        parts += [describe(aliases, value) for value, aliases in names.items()]
        if title == "Settings":
            parts += settings()
    return "\n".join([*parts, "## Many machines\n", *collectives()])


if __name__ == "__main__":
    PAGE.write_text(reference_page(), encoding="utf-8")
