"""What a program should compute, from NumPy and dual numbers alone.

Memory is one list of dual numbers. Each tape, `jvp` and `hvp` adds an infinitesimal to it. A write that one of them
does not see leaves its terms as they were, so it passes no derivative on and takes none. A graph is its operations, and
a checkpoint is a loop.
"""

import math
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
from model import programs as p
from model.duals import Dual, Infinitesimal, perturbation, sin

ZERO = Dual.of(0.0)
SIZE = sum(map(math.prod, p.SHAPES.values()))
UNIT_VECTORS = np.eye(SIZE)


def _lay_out():
    cells = iter(range(SIZE))
    return {name: np.fromiter(cells, int, math.prod(shape)).reshape(shape) for name, shape in p.SHAPES.items()}


CELLS = _lay_out()
RETAINED = set(CELLS["retained"].flat)


def cells(target):
    """The positions in memory of a view, or of the array with a name."""
    return (CELLS[target].flatten() if isinstance(target, str) else target.of(CELLS[target.array])).tolist()


class Unspecified(Exception):
    """The documented rules do not say what this program gives."""


class Derivative(Infinitesimal):
    def __init__(self, kind):
        super().__init__(is_gradient=kind != "jvp")
        self.kind = kind
        self.name = None
        self.given = set()  # The cells that recorded launches were given.
        self.perhaps_given = set()
        self.stored_while_closed = set()
        self.inner_tapes = set()
        self.has_run_backward = False


class Oracle:
    def __init__(self):
        self.memory = [Dual.of(x) for values in p.initial_values().values() for x in values.flat]
        self.gradients = [ZERO] * SIZE
        self.gradients_from = set()  # The tapes whose backward passes have added to the gradients.
        self.tapes, self.graphs = {}, {}
        self.open = []
        self.is_replaying = False
        self.indices = p.indices(0)
        self.counts = (1,) * p.COUNTERS
        self.link = None
        self.points = p.POINTS[0]
        self.extent = p.COLUMNS

    def state(self):
        values, gradients = (np.array([x.value for x in each]) for each in (self.memory, self.gradients))
        return {name: values[at] for name, at in CELLS.items()} | {
            f"{name}.grad": gradients[at] for name, at in CELLS.items()
        }

    def run(self, block):
        for operation in block:
            self.apply(operation)

    def apply(self, operation):
        match operation:
            case p.Combine(a, b, out, via):
                self.combine(cells(a), cells(b), cells(out), via)
            case p.Accumulate(source, out):
                self.give(source, out)
                for i, j in zip(cells(source), cells(out)):
                    self.memory[j] += sin(self.load(i))
            case p.Scatter(source, out):
                self.give(source, out)
                for i, index in zip(cells(source), self.indices):
                    self.memory[cells(out)[index]] += sin(self.load(i)) * 0.5
            case p.Iterate(source, out, counter):
                self.give(source, out)
                for i, j in zip(cells(source), cells(out)):
                    x = self.load(i)
                    for _ in range(self.counts[counter]):
                        x = sin(x) + 0.25
                    self.store(j, x)
            case p.Advance(array, source_row, target_row, shift):
                self.give(array)
                source, target = CELLS[array][[source_row, target_row]]
                for i, j in enumerate(target):
                    self.store(j, sin(self.load(source[i - shift]) + self.load(source[i])) + self.load(j) * 0.5)
            case p.AddToLoss(source, loss):
                self.give(source, loss)
                self.memory[cells(loss)[0]] += sum(sin(self.load(i)) for i in cells(source))
            case p.CustomSine(source, out, _):
                self.perhaps_give(cells(source))
                self.store_all(out, [sin(self.load(i)) for i in cells(source)])
            case p.Copy(source, out):
                self.give(source)
                self.store_all(out, [self.load(i) for i in cells(source)])
            case p.Fill(out, value):
                self.write_from_python(cells(out), [value] * len(cells(out)))
            case p.Assign(out, seed, via):
                targets = cells(out)[:1] if via == "element" else cells(out)
                self.write_from_python(targets, p.numbers(seed, len(targets)))
                if via == "copy":
                    self.perhaps_give(targets, [*self.open, *self.tapes.values()])
            case p.SetIndices(seed):
                self.indices = p.indices(seed)
            case p.SetCounters(counts):
                self.counts = counts
            case p.SetLink(source, out):
                self.link = source, out
            case p.FollowLink():
                require(self.link)
                self.give(*self.link)
                for i, j in zip(cells(self.link[0])[: p.ROWS], cells(self.link[1])):
                    self.store(j, sin(self.load(i) + self.load(j) * 0.5))
            case p.MovePoints(source, points):
                self.give(source)
                self.store_all(points, [self.load(i) for i in cells(source)])
                self.refit()
            case p.AssignPoints(points, seed):
                self.write_from_python(cells(points), p.numbers(seed, 9))
                self.refit()
            case p.ReplacePoints(points):
                self.points = points
                self.refit()
            case p.SampleMesh(out):
                self.give(self.points, out)
                for i, j in enumerate(cells(out)):
                    x, y, z = self.position_on_face(0.25, i / 32)
                    self.memory[j] += x * y + z
            case p.SetExtent(extent):
                self.extent = extent
            case p.RelaxField(source_row, target_row):
                self.perhaps_give(cells("field"))
                if self.extent:
                    self.give("field")
                for i, j in CELLS["field"][[source_row, target_row], : self.extent].T:
                    self.store(j, sin(self.load(i)) + self.load(j) * 0.5)
            case p.ScaleField(row):
                self.give("field")
                mean = sum(map(self.load, CELLS["field"][row])) * (1 / p.COLUMNS)
                for i in CELLS["field"][row]:
                    self.store(i, sin(self.load(i) * mean + 0.5))
            case p.Record(tape, resumes, body):
                if tape in self.gradients_from and not resumes:
                    self.gradients_from.add("an earlier replay")
                with self.opened(self.resume(tape) if resumes else self.begin(tape)):
                    self.run(body)
            case p.Backward(tape, loss, seeded, seed):
                require(tape in self.tapes)
                seeds = [(cells(view), p.numbers([seed, n], len(cells(view)))) for n, view in enumerate(seeded)]
                self.backward(self.tapes[tape], [(cells(loss), [1.0])] if loss else seeds)
            case p.ZeroTape(tape):
                require(tape in self.tapes and self.tapes[tape].has_run_backward)
                require(self.gradients_from <= {tape})
                self.apply(p.ZeroGradients())
            case p.ZeroGradients():
                self.gradients, self.gradients_from = [ZERO] * SIZE, set()
            case p.Checkpoint(_, body) | p.Step(body):
                self.run(body)
            case p.Capture(graph, body):
                require(all(each.graph in self.graphs for each in p.walk(body) if isinstance(each, p.Replay)))
                require(self.link or p.FollowLink() not in p.walk(body))
                self.graphs[graph] = body
            case p.Replay(graph):
                require(graph in self.graphs)
                was_replaying, self.is_replaying = self.is_replaying, True
                self.run(self.graphs[graph])
                self.is_replaying = was_replaying
            case p.If(counter, body, otherwise):
                self.decide()
                self.run(body if self.counts[counter] else otherwise)
            case p.While(counter, _, body):
                self.decide()
                self.run(body * self.counts[counter])
            case p.Jvp(inputs, outputs, seed, body):
                self.jvp(inputs, outputs, seed, body)
            case p.Hvp(inputs, loss, seed, body):
                self.hvp(inputs, loss, seed, body)
            case p.TorchFunction(seed, body):
                self.torch_function(seed, body)
            case _:
                raise NotImplementedError(operation)

    def closed_tapes(self):
        return {tape for tape in self.tapes.values() if tape not in self.open}

    def load(self, cell):
        return self.memory[cell].without(self.closed_tapes())

    def store(self, cell, number, unseen_by=frozenset()):
        unseen_by = self.closed_tapes() | unseen_by
        self.memory[cell] = number.without(unseen_by) + self.memory[cell].only(unseen_by)
        for derivative in set(self.open) - unseen_by:
            self.retain(cell, derivative)

    def retain(self, cell, derivative):
        """With `retain_grad`, each value that an element holds counts as an input."""
        if cell in RETAINED and derivative.kind == "tape":
            self.memory[cell] += perturbation(derivative, UNIT_VECTORS[cell])

    def store_all(self, target, numbers):
        self.give(target)
        for cell, number in zip(cells(target), numbers):
            self.store(cell, number)

    def give(self, *targets):
        for derivative in self.open:
            derivative.given.update(*map(cells, targets))

    def perhaps_give(self, targets, derivatives=None):
        for derivative in derivatives or self.open:
            derivative.perhaps_given.update(targets)

    def refit(self):
        self.perhaps_give([cell for points in p.POINTS for cell in cells(points)])

    def position_on_face(self, u, v):
        return [self.load(a) * u + self.load(b) * v + self.load(c) * (1 - u - v) for a, b, c in CELLS[self.points].T]

    def decide(self):
        """The rules do not say whether a captured launch that does not run was given its arrays."""
        if self.is_replaying:
            self.perhaps_give(range(SIZE))

    def combine(self, a, b, out, via):
        unseen_by = {each for each in self.open if via == "unrecorded" and each.kind in ("tape", "torch")}
        for derivative in set(self.open) - unseen_by:
            derivative.given.update(a, b, out)
        earlier = {cell: self.load(cell) for cell in a + b}
        for i, j, k in zip(a, b, out):
            x = earlier[i] if via == "clone" else self.load(i)
            if via == "temporary":
                x = sin(earlier[i] * earlier[j] + earlier[i])
            self.store(k, sin(x * self.load(j) + x), unseen_by)

    def write_from_python(self, targets, values):
        """This is a store where a recorded launch was given any of the elements, and otherwise sets an input."""
        inputs_of = {each for each in self.open if each.given.isdisjoint(targets)}
        require(all(each.perhaps_given.isdisjoint(targets) for each in inputs_of))
        for tape in self.closed_tapes():
            tape.stored_while_closed.add(tuple(targets))
        for cell, value in zip(targets, values):
            self.store(cell, Dual.of(value), inputs_of)

    @contextmanager
    def opened(self, derivative):
        self.open.append(derivative)
        yield derivative
        self.open.pop()

    def by_all_cells(self, kind):
        derivative = Derivative(kind)
        self.memory = [x + perturbation(derivative, unit) for x, unit in zip(self.memory, UNIT_VECTORS)]
        return derivative

    def along_directions(self, inputs, seed):
        derivative = Derivative("jvp")
        for n, name in enumerate(inputs):
            for cell, direction in zip(cells(name), p.numbers([seed, n], p.SHAPES[name]).flat):
                self.memory[cell] += perturbation(derivative, direction)
        return derivative

    def forget(self, *derivatives):
        self.memory = [x.without(derivatives) for x in self.memory]
        self.gradients = [x.without(derivatives) for x in self.gradients]

    def begin(self, name):
        if name in self.tapes:  # A graph is being replayed again.
            self.forget(self.tapes[name])
        for outer in self.open:
            outer.inner_tapes.add(name)
        self.tapes[name] = self.by_all_cells("tape")
        self.tapes[name].name = name
        return self.tapes[name]

    def resume(self, name):
        require(name in self.tapes)
        tape = self.tapes[name]
        for targets in tape.stored_while_closed:
            if tape.given.isdisjoint(targets):
                require(tape.perhaps_given.isdisjoint(targets))
                continue
            for cell in targets:
                self.memory[cell] = self.memory[cell].without({tape})
                self.retain(cell, tape)
        tape.stored_while_closed.clear()
        return tape

    def backward(self, tape, seeds):
        related = {tape.name} | tape.inner_tapes
        if seeds:
            require(self.gradients_from <= related)
        else:
            require(self.gradients_from.isdisjoint(related))
            require(not any(self.gradients[cell].value for cell in RETAINED))
            seeds = [(range(SIZE), self.gradients.copy())]
        total = ZERO
        for targets, weights in seeds:
            for cell, weight in zip(targets, weights):
                total += self.memory[cell].only({tape}) * weight
                self.gradients[cell] = ZERO
        gradient = total.derivative(tape)
        self.gradients = [x + gradient.entry(cell) for cell, x in enumerate(self.gradients)]
        self.gradients_from.add(tape.name)
        tape.has_run_backward = True

    def jvp(self, inputs, outputs, seed, body):
        with self.opened(self.along_directions(inputs, seed)) as tangent:
            self.run(body)
        results = []
        for output in outputs:
            name = output.removesuffix(".grad")
            numbers = [self.load(cell) if name == output else self.gradients[cell] for cell in cells(name)]
            results.append([x.derivative(tangent) for x in numbers])
        self.forget(tangent)
        for name, numbers in zip(p.RESULTS, results):
            self.store_all(name, numbers)

    def hvp(self, inputs, loss, seed, body):
        tangent, gradient = self.along_directions(inputs, seed), self.by_all_cells("hvp")
        with self.opened(tangent), self.opened(gradient):
            self.run(body)
        self.store_gradients(self.load(cells(loss)[0]).derivative(tangent), gradient, inputs)
        self.forget(tangent, gradient)

    def torch_function(self, seed, body):
        with self.opened(self.by_all_cells("torch")) as gradient:
            self.perhaps_give(range(SIZE))  # The function works on copies of the tensors.
            self.run(body)
        outputs = [self.load(cell) for name in p.TENSORS for cell in cells(name)]
        total = sum(x * weight for x, weight in zip(outputs, p.numbers(seed, len(outputs))))
        self.store_gradients(total, gradient, p.TENSORS)
        self.forget(gradient)

    def store_gradients(self, total, gradient, inputs):
        for result, name in zip(p.RESULTS, inputs):
            self.store_all(result, [total.derivative(gradient).entry(cell) for cell in cells(name)])


def require(condition):
    if not condition:
        raise Unspecified


@lru_cache(maxsize=1)  # The generator has just run the program, to see that it is specified.
def expected_states(program):
    """All values and gradients after each outermost operation."""
    oracle, states = Oracle(), []
    for operation in program:
        oracle.apply(operation)
        states.append(oracle.state())
    return states
