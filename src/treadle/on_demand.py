"""The names that `treadle` does not hold: subpackages, imported at first use, and what it lacks of Warp."""

import importlib
import re
import sys
from collections.abc import Callable
from typing import Any

from treadle.errors import UnsupportedError
from treadle.runtime.api import arguments
from treadle.types.arrays import ArrayType
from treadle.types.composites import composite_named

_SUBPACKAGES = (
    "_src",
    "autograd",
    "distributed",
    "functions",
    "geometry",
    "interop",
    "optim",
    "render",
    "sparse",
    "taichi",
    "utils",
    "volumes",
)
_GEOMETRY = (
    r"(Bvh|Mesh|HashGrid|MarchingCubes|(tile_)?(bvh|mesh|hash_grid|query)_|closest_point_|intersect_|is_cubql).*"
)
_STARRED = {
    "treadle.functions": r"custom_gradient|jit|no_grad|value_and_grad",
    "treadle.native": r"func_native",
    "treadle.interop": r"(Jax|clear_jax_)\w+|jax_callable|jax_kernel|torch_function|\w*(from|to)_(dlpack|jax|torch)",
}
"""The lazy names that `from treadle import *` gives too."""
_LAZY = {
    "treadle.volumes": r"Volume|volume_\w+",
    "treadle.geometry": _GEOMETRY,
    "treadle.textures": r"Texture([123]D|AddressMode|FilterMode)?|texture_sample",
    "treadle.tiles": r"(un)?tile(_.*)?|launch_tiled|block_dim",
    "treadle.geometry.queries.tiled": r"tile_(bvh|mesh|query)_.*|(bvh|mesh)_.*_tiled|(Bvh|Mesh).*Tiled",
}
_UNSUPPORTED = {
    r"GLTexture.*|TextureResourceFlags|RegisteredGLBuffer": "OpenGL's textures and buffers",
    r"fem": "finite elements",
    r"address_of": "addresses in kernels",
    r"(?i).*(cuda|mempool|peer_?access|ipc_|allocator).*": "these tools for CUDA",
    r".*paddle": "Paddle's tensors",
    r"(Scoped|get_|set_)?[lL]og(ger|Level)": "loggers",
    r".*fabricarray.*": "Fabric arrays",
    r"capture_(save|load.*)|.*_aot_module": "saved graphs and modules",
}


def attributes_from(package: str, modules: dict[str, str]) -> Callable[[str], Any]:
    """A package's `__getattr__`. It finds each name in a module, or as that module, which it imports only then."""

    def find_attribute(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}", name=name, obj=sys.modules[package])
        module = importlib.import_module(modules[name])
        return module if module.__name__ == f"{package}.{name}" else getattr(module, name)

    return find_attribute


def names() -> list[str]:
    """All of `treadle`'s names. To list the lazy ones, it imports their packages."""
    return sorted({*vars(importlib.import_module("treadle")), *_SUBPACKAGES, *_names_in(_STARRED | _LAZY)})


def _names_in(patterns: dict[str, str]) -> list[str]:
    packages = {importlib.import_module(package): pattern for package, pattern in patterns.items()}
    return [name for package, pattern in packages.items() for name in dir(package) if re.fullmatch(pattern, name)]


def find(name: str) -> Any:
    own = vars(importlib.import_module("treadle"))
    if name == "__all__":
        own.update({name: find(name) for name in _names_in(_STARRED)})
        return [name for name in own if not name.startswith("_")]
    for package, pattern in _STARRED.items():
        if re.fullmatch(pattern, name) and hasattr(module := importlib.import_module(package), name):
            return own.setdefault(name, getattr(module, name))
    if name in _SUBPACKAGES:
        return importlib.import_module(f"treadle.{name}")
    for package, pattern in _LAZY.items():
        if re.fullmatch(pattern, name) and hasattr(module := importlib.import_module(package), name):
            return getattr(module, name)
    if dtype := composite_named(name):  # Otherwise cloudpickle would make a second class of a type such as `vec5f`.
        return dtype
    for pattern, feature in _UNSUPPORTED.items():
        if re.fullmatch(pattern, name):
            raise UnsupportedError(f"`{name}` is not available: {feature} are not supported by Treadle")
    raise AttributeError(
        f"module 'treadle' has no attribute {name!r}", name=name, obj=importlib.import_module("treadle")
    )


def _tensor_argument(value: Any, wanted: ArrayType) -> Any:
    """A program may give a launch a tensor without having named any part of `interop`."""
    if "torch" not in sys.modules:
        return None
    return importlib.import_module("treadle.interop.torch").as_argument(value, wanted)


arguments.ADAPTERS.append(_tensor_argument)
