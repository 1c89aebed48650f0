"""A kernel for definite templates and types of arrays: lowering it, and launching its stages."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import compress
from typing import Any

from treadle.errors import CompileError
from treadle.frontend.functions import parameter_tree
from treadle.frontend.objects import Fixed, leaves, structure
from treadle.ir import ops
from treadle.ir.builder import Builder
from treadle.runtime.arrays.array import array
from treadle.runtime.arrays.transfers import clone, copy
from treadle.runtime.launches.launching import launch
from treadle.runtime.recording import current
from treadle.taichi.by_hand import Backward
from treadle.taichi.parameters import ArrayKey, Parameter
from treadle.taichi.settings import cfg
from treadle.taichi.stages import Arguments, Splitter
from treadle.taichi.statements import TaichiScope
from treadle.taichi.storage import KernelCompilation, LowerAgain
from treadle.taichi.values import assembled
from treadle.types.functions import Definition

MAX_SEEDS = 65536


class Instance:
    """`given` holds the value of each template, the key of each ndarray, and nothing for the other parameters."""

    def __init__(self, definition: Definition, parameters: list[Parameter], given: Mapping[str, Any]) -> None:
        in_memory, lowered = set[Any](), None
        while lowered is None:
            with suppress(LowerAgain):
                lowered = _lower(definition, parameters, given, in_memory)
        (compilation, result), where = lowered, definition.source.position(definition.source.tree)
        self.result_shape = structure(result)
        if result is None and definition.annotations.get("return") is not None:
            raise CompileError(
                f"`{definition.name}` is declared to return a value, but has no `return`", positions=[where]
            )
        if result is not None and not leaves(result):
            raise CompileError("a kernel can return only numbers, vectors, matrices and structs", positions=[where])

        splitter = Splitter(compilation, where, leaves(result))
        self.stages, self.read_result = splitter.stages(), splitter.result_reader()
        self.hidden_types = [tree.type.dtype for tree in compilation.hidden]
        written = {root for stage in self.stages for root in stage.only.effects.written}
        self.is_written = [tree.leaves[0] in written for tree in compilation.parameters.values()]
        self.names_gradients = any(p.grad in s.only.effects.roots for s in self.stages for p in s.only.signature.arrays)
        self.draws = bool(compilation.draws)
        self.prints = any(inst.op is ops.PRINT for inst in compilation.top.walk())
        self.is_plain = result is None and not (self.hidden_types or self.draws or self.prints)
        self.backward = Backward(self.stages, compilation, where)
        self.templates = given
        """Kept alive, because instances are found by their identities."""
        self._spare: list[Arguments] = []
        self._seeds: dict[Any, int] = {}
        """The seed of the latest call with each list of arguments, until `grad` has used it."""

    def run(self, args: Arguments) -> Any:
        if self.is_plain:
            for stage in self.stages:
                launch(stage, stage.extents or stage.measure(args), stage.fields + args)  # type: ignore[arg-type]
            return None
        hidden, seed = self._hidden_arrays(), (self._new_seed(args),) if self.draws else ()
        args += hidden + seed
        if self.prints:
            sys.stdout.flush()
        for stage in self.stages:
            launch(stage, stage.extents or stage.measure(args), stage.fields + args)  # type: ignore[arg-type]
        result = _built(self.result_shape, iter(self.read_result(args)))
        if current.tape is None:  # A tape keeps the arrays that it has recorded.
            self._spare.append(hidden)
        return result

    def run_backward(self, args: Arguments) -> None:
        hidden, seed = self._hidden_arrays(), self._seeds.pop(_identity(args), None) if self.draws else None
        self.backward.run(args + hidden + (seed or 0,) * self.draws, seed is not None)
        self._spare.append(hidden)

    def run_across(self, args: Arguments, is_backward: bool) -> Any:
        """Run on copies of the arrays that lie on another device than the fields, and bring back what has changed."""
        keys = _identity(args)
        near = {key: x for key, x in zip(keys, args) if isinstance(x, array) and x.device is not cfg.device}
        far = {key: clone(given, cfg.device) for key, given in near.items()}
        carried = tuple(far.get(key, given) for key, given in zip(keys, args))
        has_gradients = is_backward or self.names_gradients
        gradients = [
            (given.grad, far[key].grad) for key, given in near.items() if has_gradients and given.requires_grad
        ]
        for own, other in gradients:
            copy(other, own)
        result = (self.run_backward if is_backward else self.run)(carried)
        for own, other in gradients:
            copy(own, other)
        for key in () if is_backward else near.keys() & compress(keys, self.is_written):
            copy(near[key], far[key])
        return result

    def _new_seed(self, args: Arguments) -> int:
        if len(self._seeds) >= MAX_SEEDS:
            self._seeds.clear()
        seed = self._seeds[_identity(args)] = next(cfg.seeds)
        return seed

    def _hidden_arrays(self) -> Arguments:
        try:
            return self._spare.pop()
        except IndexError:
            return tuple(
                array(dtype=dtype, shape=1, requires_grad=True, device=cfg.device) for dtype in self.hidden_types
            )


def _lower(
    definition: Definition, parameters: list[Parameter], given: Mapping[str, Any], in_memory: set[Any]
) -> tuple[KernelCompilation, Any]:
    builder, arguments = Builder(), dict(given)
    compilation = KernelCompilation(is_debug=cfg.debug, top=builder.block, in_memory=in_memory)
    for name, dtype in ((parameter.name, parameter.dtype) for parameter in parameters):
        if dtype is not None:
            arguments[name] = compilation.parameters[name] = parameter_tree(name, dtype)
        elif isinstance(given[name], ArrayKey):
            arguments[name] = compilation.ndarray(name, *given[name])
    result, _ = TaichiScope(compilation, definition, builder, in_rule=False).lower_with(arguments)
    return compilation, result


def _identity(args: Arguments) -> tuple[Any, ...]:
    return tuple([(x._address, x._layout) if isinstance(x, array) else repr(x) for x in args])


def _built(shape: Any, numbers: Iterator[Any]) -> Any:
    if isinstance(shape, tuple):
        return tuple(_built(part, numbers) for part in shape)
    return shape.content if isinstance(shape, Fixed) else assembled(shape, [next(numbers) for _ in shape._leaves_])
