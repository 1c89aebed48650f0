"""Instances of generic kernels, for types that are named ahead of a launch."""

from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Any

from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.kernels.modules import get_module
from treadle.types.functions import Definition
from treadle.types.generics import admits, as_type, is_concrete, type_name
from treadle.types.values import describe


def overload(kernel: Kernel | Callable[..., Any], arg_types: Mapping[str, Any] | Sequence[Any] | None = None) -> Kernel:
    """Return a generic kernel's instance for some types: those of all parameters in order, or of some by name.

    As a decorator, it takes a stub that has the kernel's name and concrete annotations, and returns the generic kernel.
    A launch makes the instance that it needs, so neither is required.
    """
    if isinstance(kernel, Kernel):
        if not kernel.is_generic:
            raise RuntimeError(f"kernel `{kernel.key}` is not generic, and so cannot be overloaded")
        return kernel.instance(_types_for(kernel, arg_types))
    if not hasattr(kernel, "__code__"):
        raise TypeError(f"`overload` takes a kernel or a stub of one, not {describe(kernel)}")
    stub, generic = Definition(kernel), _kernel_named_like(kernel)
    if stub.annotations.get("return") not in (None, NoneType):
        raise TypeError(f"the stub of `{generic.key}` is declared to return a value, but a kernel returns none")
    generic.instance(_types_for(generic, stub.parameter_annotations))
    return generic


def _kernel_named_like(stub: Callable[..., Any]) -> Kernel:
    candidates: list[Kernel] = list(get_module(stub.__module__).generic_kernels.values())
    found = [kernel for kernel in candidates if kernel.func.__qualname__ == stub.__qualname__]
    if len(found) != 1:
        raise RuntimeError(f"the stub `{stub.__name__}` must name one generic kernel, but names {len(found)}")
    return found[0]


def _types_for(kernel: Kernel, given: Mapping[str, Any] | Sequence[Any] | None) -> tuple[Any, ...]:
    if isinstance(given, Mapping):
        if unknown := given.keys() - kernel.names:
            raise RuntimeError(f"kernel `{kernel.key}` has no parameter `{min(unknown)}`")
        given = [given.get(name, declared) for name, declared in zip(kernel.names, kernel.types)]
    if given is None or len(given) != len(kernel.names):
        raise RuntimeError(f"an overload of `{kernel.key}` needs a type for each of {', '.join(kernel.names)}")
    types = tuple(map(as_type, given))
    for name, pattern, dtype in zip(kernel.names, kernel.types, types):
        if not is_concrete(dtype) or not admits(pattern, dtype, {}):
            role = f"the parameter `{name}: {type_name(pattern)}` of kernel `{kernel.key}`"
            raise TypeError(f"{role} cannot be given the type {type_name(dtype)}")
    return types
