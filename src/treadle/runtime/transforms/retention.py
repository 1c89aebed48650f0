"""`retain_grad`: a gradient that keeps what stores take from it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from treadle.runtime.commands.command import Move, Reset
from treadle.runtime.commands.handlers import Level
from treadle.runtime.kernels.utility_kernels import add_elements, add_where_nonzero
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.regions import Allocation, overlap
from treadle.runtime.transforms.gradients import clear_in_graph, on_floats, zeros_like
from treadle.runtime.transforms.leftovers import Leftovers


class Retention:
    """That of one backward pass."""

    def __init__(self, level: Level) -> None:
        self._level = level
        self.taken: dict[Allocation, Allocation] = {}
        """For the memory of retained gradients, where stores leave a copy of what they take."""
        self._seeds: dict[Buffer, tuple[Buffer, Buffer]] = {}
        """Each retained gradient, with the seed that the user had put there, and with its whole seed."""
        self.remains: dict[Buffer, Buffer] = {}
        """Once the pass has ended, the part of each that is a seed for other tapes."""

    def begin(self, grads: Iterable[Buffer], seeded: Sequence[Buffer]) -> None:
        """`seeded` has the buffers with explicit seeds."""
        for grad in grads:
            seed = zeros_like(grad)
            if grad._memory not in self.taken:
                clear_in_graph(self.taken.setdefault(grad._memory, grad._memory.device.allocate(grad._memory.size)))
            parts = [buffer.grad for buffer in seeded if overlap(buffer.grad, grad)]
            explicit = [part._twin_in(seed._memory, seed._address - grad._address) for part in parts]
            whole = zeros_like(grad) if explicit else seed
            self._level.submit(Move(whole, grad))
            if explicit:
                self._level.submit_all([Move(seed, grad), Reset(explicit)])
            self._seeds[grad] = seed, whole

    def end(self) -> None:
        """Give each gradient what stores took from it."""
        for grad, (seed, _) in self._seeds.items():
            twin = self.taken[grad._memory]
            taken = grad._twin_in(twin, twin.address - grad._memory.address)
            remains = self.remains[grad] = zeros_like(grad)
            self._level.submit_all([Move(remains, grad), *on_floats(add_where_nonzero, seed, taken, remains)])
            self._level.submit_all(on_floats(add_elements, taken, grad))

    def note_seeds_in(self, leftovers: Leftovers) -> None:
        for grad, (seed, whole) in self._seeds.items():
            for leftover in leftovers.of(grad):
                leftover.for_this_tape = seed
                leftover.for_no_seeds = whole
                leftover.for_others = self.remains[grad]
