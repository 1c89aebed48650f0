"""How a backward pass tells seeds from the results that earlier passes left in the same gradients."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from treadle.errors import warn_of_gradient
from treadle.runtime.commands.command import Custom, Move, Reset
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import Level
from treadle.runtime.kernels.utility_kernels import add_elements, move_unless, split_unchanged
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.regions import MemorySpace, Region
from treadle.runtime.transforms.flags import Flag, with_zeros
from treadle.runtime.transforms.gradients import on_floats, zeros_like
from treadle.runtime.transforms.intervals import Interval
from treadle.runtime.transforms.leftovers import Leftover, Leftovers, is_nonzero, leftovers_on, signs_of_seeds
from treadle.runtime.transforms.outputs import Outputs

_STALE = (
    "an earlier backward pass left a gradient in the `grad` of {}, for values that have been replaced since, and this "
    "pass takes it as a seed: call `tape.zero()` between the two, or give the seed in `grads=`"
)
_AMBIGUOUS = (
    "the `grad` of {} is shared with NumPy or another library, so this backward pass cannot tell a seed there from the "
    "result of the last pass, and takes it as a result: call `tape.zero()` between the two"
)
_SEVERAL_DEVICES = (
    "a graph cannot tell seeds from the results of its last backward pass on several devices: call `tape.zero()` "
    "between the two, or give the seed in `grads=`"
)


class _Result(NamedTuple):
    """A leftover in the gradient of an output, and where its tape lies in time."""

    leftover: Leftover
    output: Buffer
    is_stale: bool
    """Whether it is from an earlier tape, or replay."""
    is_chained: bool
    """Whether it is from a later tape, and so a seed."""
    replaced: Sequence[Region]
    """The parts of the output that were replaced before that later tape began."""

    @property
    def is_related(self) -> bool:
        """Whether it is from this run of the tape, or from a tape around or inside it."""
        return not (self.is_stale or self.is_chained)

    @property
    def warning(self) -> str:
        return (_AMBIGUOUS if self.is_related else _STALE).format(repr(self.output))

    def is_in(self, parts: Iterable[Region]) -> bool:
        """Whether it is not zero for any of some parts of the output."""
        return self.leftover.holds_result(self.output.grad._memory, self._in_gradient(parts))

    def flag_if_in(self, parts: Iterable[Region]) -> Flag:
        return self.leftover.flag_result(self.output.grad._memory, self._in_gradient(parts))

    def _in_gradient(self, parts: Iterable[Region]) -> Iterator[Region]:
        grad = self.output.grad
        distance = grad._address - self.output._address
        return (Region(grad._memory, part._address + distance, part._layout) for part in parts)


class EarlierResults:
    """One pass sets them aside, so that they do not count as seeds, and adds them back when it ends."""

    def __init__(self, level: Level, interval: Interval, outputs: Outputs, seeded: Sequence[Buffer]) -> None:
        """`seeded` has the buffers with explicit seeds."""
        self._level = level
        self._interval = interval
        self._outputs = outputs
        self.seeded = seeded
        self.has_seed = bool(seeded)
        """Whether the pass is known to start from something other than these results."""
        self.forget()

    def forget(self) -> None:
        """Be ready for another pass."""
        self.seeded_outside: dict[Buffer, bool | Flag] = {}
        """The gradients that hold seeds, and that another library can write."""
        self._nested: dict[Interval, bool] = {}
        self._aside: list[tuple[Buffer, Buffer]] = []

    def set_aside(self, outputs: Sequence[Buffer]) -> list[Buffer]:
        """Return those of the outputs whose gradients held results."""
        level = self._level
        results: list[_Result] = []
        for output in outputs:
            for leftovers in leftovers_on(output.grad._memory, level.base):
                found = leftovers.of(output.grad)
                leftovers.remove(found, output.grad._memory)
                found = [own for own in found if self.seeded or not any(own.seeded_if)]
                results += [self._result(leftovers, own, output) for own in found]
        judge = self._judge_in_graph if level.is_deferred else self._judge
        are_results = judge(results) if results else False
        if are_results is False:
            results = []
        for result in results:
            self._set_aside(result, are_results)
        if not (self.seeded or level.is_deferred):
            self.seeded_outside |= signs_of_seeds(output.grad for output in outputs if output.grad._memory.is_shared)
        return [result.output for result in results]

    def add_back(self) -> None:
        for aside, grad in self._aside:
            self._level.submit_all(on_floats(add_elements, aside, grad))

    def check_former_inputs(self, outputs: Iterable[Buffer]) -> None:
        """Warn if an earlier tape only read what this one writes, and left a gradient there.

        Parameters gather gradients over many passes, so theirs get no `Leftover`, but only a note of the tape.
        """
        explicit = {buffer.grad._memory for buffer in self.seeded}
        for output in outputs:
            grad = output.grad
            earlier = grad._memory.filled_by
            grad._memory.filled_by = None
            is_stale = isinstance(earlier, Interval) and earlier.precedes(self._interval)
            if is_stale and explicit and grad._memory not in explicit:
                if not any(leftovers.of(grad) for leftovers in leftovers_on(grad._memory, EXECUTOR)):
                    self._judge([_Result(Leftover((grad._address, grad._layout), set()), output, True, False, ())])

    def _result(self, leftovers: Leftovers, own: Leftover, output: Buffer) -> _Result:
        other = leftovers.interval
        if other not in self._nested:
            self._nested[other] = other.nests_with(self._interval)
        is_stale = leftovers.is_before(self._interval)
        is_chained = not (is_stale or self._nested[other])
        replaced = self._interval.assigned_before(other, output._memory) if is_chained else ()
        return _Result(own, output, is_stale, is_chained, replaced)

    def _judge(self, results: Sequence[_Result]) -> bool | Flag:
        """Whether they count as results, and if so warn of doubtful ones. With no other seeds, they are the seeds."""
        doubtful = [(result, parts) for result in results if (parts := self._doubtful_parts(result))]
        devices = self._devices(results)
        if len(devices) == 1 and MemorySpace.host not in devices:
            return self._judge_on_device(results, doubtful, *devices)
        doubt = next((result.warning for result, parts in doubtful if result.is_in(parts)), None)
        is_undecided = not self.has_seed and (doubt or any(result.is_related for result in results))
        if is_undecided and not self._finds_seed(results):
            return any(result.leftover.is_retained for result in results)
        if doubt:
            warn_of_gradient(doubt)
        return True

    def _judge_on_device(
        self, results: Sequence[_Result], doubtful: Sequence[tuple[_Result, Iterable[Region]]], device: MemorySpace
    ) -> bool | Flag:
        """The same without a wait. Warnings come later."""
        is_undecided = not self.has_seed and (doubtful or any(result.is_related for result in results))
        seed = self._flag_seed(results, Flag(device)) if is_undecided else None
        for result, parts in doubtful:
            doubt = result.flag_if_in(parts)
            if seed is not None:
                doubt.clear_unless(seed)
            doubt.when_set(partial(warn_of_gradient, result.warning))
        return True if seed is None or any(result.leftover.is_retained for result in results) else seed

    def _judge_in_graph(self, results: Sequence[_Result]) -> bool | Flag:
        """The same for the results of passes that the graph holds too. Only the warnings need Python."""
        if any(result.is_stale or result.replaced for result in results):
            self._level.submit(Custom("a check of seeds", partial(self._judge, results)))
        is_undecided = not self.has_seed and any(result.is_related for result in results)
        if not is_undecided or any(result.leftover.is_retained for result in results):
            return True
        device, *others = self._devices(results)
        if others:
            raise RuntimeError(_SEVERAL_DEVICES)
        return self._flag_seed(results, Flag(device, self._level))

    def _devices(self, results: Sequence[_Result]) -> set[MemorySpace]:
        searched = [*(result.output for result in results), *(() if self.has_seed else self._outputs.written)]
        return {output._memory.device for output in searched}

    def _doubtful_parts(self, result: _Result) -> Iterable[Region]:
        """The parts of the output for which it would be an unwanted seed."""
        if result.is_chained:
            return result.replaced
        return self._outputs.parts_of(result.output) if result.is_stale or result.leftover.is_ambiguous else ()

    def _finds_seed(self, results: Sequence[_Result]) -> bool:
        """Whether the outputs' gradients hold anything besides the results that are no seeds."""
        results = [result for result in results if not result.is_chained]
        if any(result.leftover.holds_seed(result.output.grad._memory) for result in results):
            return True
        return any(map(is_nonzero, self._gradients_without(results)))

    def _flag_seed(self, results: Sequence[_Result], flag: Flag) -> Flag:
        results = [result for result in results if not result.is_chained]
        changes = [pair for result in results for pair in result.leftover.changes(result.output.grad._memory)]
        for pair in (*changes, *map(with_zeros, self._gradients_without(results))):
            flag.set_if_new(pair)
        return flag

    def _gradients_without(self, results: Sequence[_Result]) -> list[Buffer]:
        outputs = {output._root for output in self._outputs.written if output.grad is not None}
        return [output.grad for output in outputs - {result.output for result in results}]

    def _set_aside(self, result: _Result, is_result: bool | Flag) -> None:
        leftover = result.leftover
        for_this_pass = leftover.for_this_tape if self.seeded else leftover.for_no_seeds
        stays = for_this_pass if result.is_related else leftover.for_others
        if stays is None and not result.is_related:
            return
        grad = leftover.gradient(result.output.grad._memory)
        aside = zeros_like(grad)
        if leftover.is_untouched and stays is None:
            commands = [Move(aside, grad), Reset([grad])]
        else:
            earlier = grad if leftover.is_untouched else leftover.copy(grad._memory, self._level.base)
            parts = earlier, zeros_like(grad) if stays is None else stays
            commands = [Reset([aside]), *on_floats(split_unchanged, *parts, grad, aside)]
        if isinstance(is_result, Flag):
            commands += on_floats(move_unless, aside, grad, others=[is_result.buffer])
        self._level.submit_all(commands)
        self._aside.append((aside, grad))
