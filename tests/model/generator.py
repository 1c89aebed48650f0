"""Draw programs: operations on random views, within nested blocks."""

import random
from dataclasses import replace
from itertools import count

from model import programs as p
from model.oracle import Unspecified, cells, expected_states

TAPE_OPTIONS = ("no_zero", "overlapping_seeds", "reentry")
"""What a tape may do beyond one block, and passes with `zero` between them."""

SPLIT_TAPES = ("chained_tapes", "captured_tape", "captured_backward")
BLOCKS = ("tape", "checkpoint", "graph", "if", "while", "jvp", "hvp", *SPLIT_TAPES)
DEEPEST = 4

ARRAY_FAMILIES = ("combine", "unrecorded", "accumulate", "scatter", "iterate", "advance", "copy", "write")
FAMILIES = (*ARRAY_FAMILIES, "loss", "record_func", "link", "mesh", "taichi")


def may_nest(block, outer):
    """Whether the rules cover a block within those in `outer`, outermost first."""
    in_plain_graph = "graph" in outer[1:]
    if block == "tape":
        in_jvp_on_tape = "tape" in outer and "jvp" in outer[outer.index("tape") :]
        has_room = outer.count("tape") < 2 and not in_plain_graph and not in_jvp_on_tape
        return has_room and set(outer) <= {"graph", "tape", "jvp"}
    if block == "jvp":
        has_room = outer.count("jvp") < 2 and not in_plain_graph
        return has_room and set(outer) <= {"graph", "tape", "jvp", "checkpoint"}
    if block == "hvp":
        return outer in ((), ("graph",))
    return not outer if block in SPLIT_TAPES else True


def draw_program(way, seed, race_free):
    """`way` is "any", or lists blocks from the outermost inwards, and then options: "graph-tape-checkpoint-no_zero"."""
    rng = random.Random(f"{way} {seed}")
    while True:
        program = Generator(rng, way, race_free).program()
        try:
            expected_states(program)
        except Unspecified:
            continue
        return program


class Generator:
    def __init__(self, rng, way, race_free):
        self.rng, self.race_free = rng, race_free
        words = way.split("-")
        self.nest = None if way == "any" else [word for word in words if word not in TAPE_OPTIONS]
        self.options = self.some(TAPE_OPTIONS) if way == "any" else set(words) & set(TAPE_OPTIONS)
        # With few arrays and few kinds of operations in a program, the same ones meet more often.
        self.grids = rng.sample(p.GRIDS[:4], rng.randint(1, 3))
        self.families = ["combine", *self.some(FAMILIES)]
        if "taichi" in self.families:
            self.grids.append("field")
        if "torch" in words:
            self.grids, self.families = list(p.TENSORS), list(ARRAY_FAMILIES)
        self.names = count()
        self.prologue = []
        self.open_tapes = []
        self.is_captured = False  # Whether the outermost tape is in a graph without its backward pass.
        self.postponed = []  # Backward passes of inner tapes, to follow the outer tape's block.

    def program(self):
        if "link" in self.families:
            self.prologue.append(self.set_link())
        body = self.block((), needs_nest=True)
        return (*self.prologue, *body)

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def some(self, choices):
        return [each for each in choices if self.chance()]

    def seed(self):
        return self.rng.randrange(1000)

    def row(self):
        return self.rng.randrange(p.ROWS)

    def view(self, size):
        rng = self.rng
        lines = [({}, p.ROWS * p.COLUMNS), ({"row": self.row()}, p.COLUMNS)]
        lines.append(({"column": rng.randrange(p.COLUMNS)}, p.ROWS))
        line, length = rng.choice([each for each in lines if each[1] >= size])
        step = rng.choice([step for step in (1, 1, -1, 2, -2) if abs(step) * (size - 1) < length])
        span = abs(step) * (size - 1) + 1
        start = rng.randint(0, length - span)
        return p.View(rng.choice(self.grids), **line, start=start, stop=start + span, step=step)

    def views(self, number, in_place=True):
        """Views of one size, of which a launch will write the last."""
        while True:
            size = self.rng.choice([p.ROWS, 9, 9, p.LONGEST_VIEW])
            *sources, out = (self.view(size) for _ in range(number))
            if sources and in_place and self.chance(0.25):
                sources[0] = out
            if all(self.is_safe(source, out, in_place) for source in sources):
                return [*sources, out]

    def is_safe(self, source, out, in_place=True):
        return not self.race_free or (in_place and source == out) or set(cells(source)).isdisjoint(cells(out))

    def write(self):
        if self.chance(0.4):
            return p.Fill(*self.views(1), self.rng.choice([0.0, 0.75]))
        return p.Assign(*self.views(1), self.seed(), self.rng.choice(["assign", "copy", "element"]))

    def set_link(self):
        """An array with `retain_grad` in an array of structs gives a warning."""
        while True:
            views = [replace(view, array="a") if view.array == "retained" else view for view in self.views(2)]
            if self.is_safe(*views):
                return p.SetLink(*views)

    def set_counters(self):
        return p.SetCounters(tuple(self.rng.randrange(3) for _ in range(p.COUNTERS)))

    def operation(self, outer):
        rng = self.rng
        may_rebind = "graph" not in outer and not self.is_captured
        match rng.choice(self.families):
            case "unrecorded":
                return p.Combine(*self.views(3), "unrecorded")
            case "accumulate":
                return p.Accumulate(*self.views(2))
            case "scatter":
                return p.SetIndices(self.seed()) if self.chance(0.3) else p.Scatter(*self.views(2, in_place=False))
            case "iterate":
                return self.set_counters() if self.chance(0.3) else p.Iterate(*self.views(2), rng.randrange(p.COUNTERS))
            case "advance":
                source, target = (rng.randrange(-p.ROWS, p.ROWS) for _ in range(2))
                races = self.race_free and (source - target) % p.ROWS == 0
                return p.Advance(rng.choice(self.grids), source, target, 0 if races else rng.randrange(2))
            case "copy":
                size = rng.choice([p.ROWS, 9, p.LONGEST_VIEW])
                return p.Copy(self.view(size), self.view(size))
            case "write":
                return self.write()
            case "loss":
                return p.AddToLoss(*self.views(1), rng.choice(p.LOSSES))
            case "record_func" if self.may_record_func(outer):
                return p.CustomSine(*self.views(2), self.open_tapes[0])
            case "link":
                return self.set_link() if may_rebind and self.chance(0.4) else p.FollowLink()
            case "mesh":
                points = rng.choice(p.POINTS)
                changes = [p.MovePoints(self.view(9), points), p.AssignPoints(points, self.seed())]
                if may_rebind:
                    changes.append(p.ReplacePoints(points))
                return rng.choice(changes) if self.chance() else p.SampleMesh(*self.views(1))
            case "taichi":
                extent = p.SetExtent(rng.randint(0, p.COLUMNS))
                return rng.choice([extent, p.RelaxField(self.row(), self.row()), p.ScaleField(self.row())])
        return p.Combine(*self.views(3), rng.choice(["arguments", "arguments", "struct", "clone", "temporary"]))

    def may_record_func(self, outer):
        return len(self.open_tapes) == 1 and not {"jvp", "hvp"} & set(outer) and "graph" not in outer[1:]

    def operations(self, outer, fewest=0, most=3):
        return [self.operation(outer) for _ in range(self.rng.randint(fewest, most))]

    def block(self, outer, needs_nest=False):
        """Operations, with further blocks among them."""
        if self.nest is not None:
            kinds = self.nest[len(outer) : len(outer) + 1]
        else:
            allowed = [kind for kind in BLOCKS if may_nest(kind, outer) and len(outer) < DEEPEST]
            if not outer:
                allowed = [kind for kind in allowed if kind not in ("checkpoint", "if", "while")] + ["tape", "graph"]
            number = self.rng.choice([1, 1, 2] if needs_nest else [0, 1, 1, 2] if len(outer) < 2 else [0, 0, 1])
            kinds = self.rng.choices(allowed, k=number) if allowed else []
        body = self.operations(outer, 1, 3 if kinds else 5)
        for kind in kinds:
            body += getattr(self, f"nested_{kind}")(outer)
            body += self.operations(outer, most=2)
        return tuple(body)

    def differentiated_block(self, outer):
        """Half of these first give whole arrays to launches, after which every write from Python is a store."""
        first = [p.Advance(name, 0, 1, 0) for name in self.grids] if self.chance() else []
        return (*first, *self.block(outer))

    def add_to_loss(self, loss):
        return [p.AddToLoss(p.View(name), loss) for name in dict.fromkeys(self.grids)]

    def record(self, outer, tape):
        self.open_tapes.append(tape)
        inner = (*outer, "tape")
        body = self.differentiated_block(inner)
        for loss in self.some(p.LOSSES):
            body += tuple(self.add_to_loss(loss))
        blocks = [p.Record(tape, False, body)]
        if "reentry" in self.options:
            blocks += [self.write() if self.chance(0.7) else p.Accumulate(*self.views(2)) for _ in range(3)]
            blocks.append(p.Record(tape, True, (p.Accumulate(*self.views(2)), *self.operations(inner))))
        self.open_tapes.pop()
        return blocks

    def backward(self, tape):
        if self.chance(0.25):
            return p.Backward(tape, loss=self.rng.choice(p.LOSSES))
        seeded = [p.View(name) for name in dict.fromkeys(self.grids) if self.chance(0.8)]
        if "overlapping_seeds" in self.options:
            seeded += [self.view(9), self.view(p.LONGEST_VIEW)]
        return p.Backward(tape, seeded=tuple(seeded or self.views(1)), seed=self.seed())

    def zero(self, tape):
        if "no_zero" in self.options and self.chance(0.7):
            return []
        return [p.ZeroTape(tape) if self.chance() else p.ZeroGradients()]

    def passes(self, outer, tape):
        passes = [*self.operations(outer, most=2), self.backward(tape)]
        for _ in range(self.rng.randrange(3)):
            passes += [*self.operations(outer, most=2), *self.zero(tape), self.backward(tape)]
        return passes

    def nested_tape(self, outer):
        tape = next(self.names)
        blocks = self.record(outer, tape)
        if outer[-1:] == ("tape",) and self.chance():
            self.postponed += [p.ZeroGradients(), self.backward(tape)]
            return blocks
        if "tape" not in outer:
            blocks += self.postponed
            self.postponed = []
        # Without this, the passes add to what inner tapes have left, or this one at an earlier replay.
        zero = [] if "no_zero" in self.options and self.chance() else [p.ZeroGradients()]
        return [*blocks, *zero, *self.passes(outer, tape)]

    def outermost_record(self, tape):
        blocks = [*self.record((), tape), *self.postponed]
        self.postponed = []
        return blocks

    def nested_chained_tapes(self, outer):
        first, second = next(self.names), next(self.names)
        blocks = [*self.outermost_record(first), *self.outermost_record(second), *self.operations(outer)]
        return [*blocks, p.ZeroGradients(), self.backward(second), p.Backward(first)]

    def nested_captured_tape(self, outer):
        """A tape in one graph, with its backward pass in another or in none."""
        tape, forward, backward = (next(self.names) for _ in range(3))
        self.is_captured = True
        program = [p.Capture(forward, tuple(self.outermost_record(tape)))]
        self.is_captured = False
        captures_backward = self.chance()
        if captures_backward:
            program.append(p.Capture(backward, (self.backward(tape),)))
        program.append(p.ZeroGradients())
        for _ in range(self.rng.randint(1, 3)):
            program += [*self.new_values(outer), p.Replay(forward), *self.operations(outer)]
            program += [p.Replay(backward) if captures_backward else self.backward(tape), *self.zero(tape)]
        return program

    def nested_captured_backward(self, outer):
        tape, graph = next(self.names), next(self.names)
        program = [*self.outermost_record(tape), p.Capture(graph, (self.backward(tape),)), p.ZeroGradients()]
        for _ in range(self.rng.randint(1, 3)):
            program += [*self.operations(outer), p.Replay(graph), *self.zero(tape)]
        return program

    def new_values(self, outer):
        return [self.set_counters(), *self.operations(outer)]

    def nested_graph(self, outer):
        graph = next(self.names)
        program = [p.Capture(graph, self.block((*outer, "graph")))]
        if "graph" in outer or self.is_captured or (outer and self.chance()):
            self.prologue.append(program.pop())
        for _ in range(self.rng.randint(1, 2 if outer else 3)):
            program += [*self.new_values(outer), p.Replay(graph)]
        return program

    def nested_checkpoint(self, outer):
        inner = (*outer, "checkpoint")
        steps = [self.block(inner), *(tuple(self.operations(inner, 1, 2)) for _ in range(self.rng.randint(1, 5)))]
        steps += self.rng.choices(steps, k=self.rng.randrange(2))
        self.rng.shuffle(steps)
        return [p.Checkpoint(self.rng.choice([None, 1, 2, 3]), tuple(map(p.Step, steps)))]

    def before_decision(self):
        """Often a decision rests on the counters that were set before a replay."""
        return [self.set_counters()] if self.chance(0.3) else []

    def nested_if(self, outer):
        sides = [self.block((*outer, "if")), tuple(self.operations((*outer, "if")))]
        self.rng.shuffle(sides)
        return [*self.before_decision(), p.If(self.rng.randrange(p.COUNTERS), *sides)]

    def nested_while(self, outer):
        loop = p.While(self.rng.randrange(p.COUNTERS), outer.count("while"), self.block((*outer, "while")))
        return [*self.before_decision(), loop]

    def two_grids(self):
        names = list(dict.fromkeys(self.grids))
        return tuple(self.rng.sample(names, min(2, len(names))))

    def use_results(self):
        """Later operations and seeds may then use the results, so that their derivatives are checked too."""
        self.grids += [name for name in p.RESULTS if name not in self.grids]

    def nested_jvp(self, outer):
        inputs = self.two_grids()
        body = self.differentiated_block((*outer, "jvp"))
        outputs = self.two_grids()
        if any(isinstance(each, p.Backward) for each in p.walk(body)):
            outputs = (f"{outputs[0]}.grad", *outputs[1:])
        self.use_results()
        return [p.Jvp(inputs, outputs, self.seed(), body)]

    def nested_hvp(self, outer):
        loss = self.rng.choice(p.LOSSES)
        body = (*self.differentiated_block((*outer, "hvp")), *self.add_to_loss(loss))
        return [p.Hvp(self.two_grids(), loss, self.seed(), body)]

    def nested_torch(self, outer):
        return [p.TorchFunction(self.seed(), self.differentiated_block((*outer, "torch")))]
