"""Run a program on Treadle, through the public API, and verify its traces."""

import copy
from collections import defaultdict

import numpy as np
from model import kernels
from model import programs as p

import treadle as wp
import treadle.taichi as ti
from treadle.runtime.commands.printer import verify


def constant(seed, shape):
    return wp.array(p.numbers(seed, shape), dtype=wp.float64)


def borrow(values, gradients):
    array = wp.array(values, dtype=wp.float64, copy=False)
    array.grad = wp.array(gradients, dtype=wp.float64, copy=False)
    return array


class Interpreter:
    def __init__(self, program):
        on_cpu = wp.get_device().is_cpu
        ti.init(arch=ti.cpu if on_cpu else ti.cuda, default_fp=ti.f64)
        values = p.initial_values()
        self.arrays = {
            name: wp.array(
                data,
                dtype=wp.vec3 if name in p.POINTS else wp.float64,
                requires_grad=True,
                retain_grad=name == "retained",
            )
            for name, data in values.items()
        }
        self.fields = kernels.Fields()
        self.fields.grid.from_numpy(values["field"])
        self.fields.extent[None] = p.COLUMNS
        self.arrays["field"] = self.fields.grid.array
        self.borrowed_rows = []
        if on_cpu:
            gradients = np.zeros_like(values["borrowed"])
            self.borrowed_rows = list(map(borrow, values["borrowed"], gradients))
            self.arrays["borrowed"] = borrow(values["borrowed"], gradients)
        if p.uses_mesh(program):
            self.mesh = wp.Mesh(self.arrays[p.POINTS[0]], wp.array([0, 1, 2], dtype=int))
        self.indices = wp.array(p.indices(0), dtype=int)
        self.counts = wp.ones(p.COUNTERS, dtype=int)
        self.remaining = wp.zeros(p.COUNTERS, dtype=int)
        self.struct = kernels.Link()
        self.links = wp.zeros(1, dtype=kernels.Link)
        self.tapes, self.graphs = defaultdict(wp.Tape), {}

    def state(self):
        names = [*self.arrays, *(f"{name}.grad" for name in self.arrays)]
        return {name: self.named(name).numpy() for name in names}

    def named(self, name):
        array = self.arrays[name.removesuffix(".grad")]
        return array.grad if name.endswith(".grad") else array

    def view(self, view):
        if view.array == "borrowed" and view.row is not None and self.borrowed_rows:
            return view.of_line(self.borrowed_rows[view.row])
        return view.of(self.arrays[view.array])

    def counter(self, position):
        return self.counts[position : position + 1]

    def launch(self, kernel, *arguments):
        """Launch a thread for each element of the first view."""
        size = next(len(self.view(each)) for each in arguments if isinstance(each, p.View))
        wp.launch(kernel, size, [self.view(each) if isinstance(each, p.View) else each for each in arguments])

    def run(self, block):
        for operation in block:
            self.apply(operation)

    def apply(self, operation):
        match operation:
            case p.Combine(a, b, out, via):
                self.combine(self.view(a), self.view(b), self.view(out), via)
            case p.Accumulate(source, out):
                self.launch(kernels.accumulate, source, out)
            case p.Scatter(source, out):
                self.launch(kernels.scatter, source, self.indices, out)
            case p.Iterate(source, out, counter):
                self.launch(kernels.iterate, source, self.counter(counter), out)
            case p.Advance(array, source_row, target_row, shift):
                wp.launch(kernels.advance, p.COLUMNS, [self.arrays[array], source_row, target_row, shift])
            case p.AddToLoss(source, loss):
                self.launch(kernels.add_to_loss, source, self.arrays[loss])
            case p.CustomSine(source, out, tape):
                self.custom_sine(self.view(source), self.view(out), self.tapes[tape])
            case p.Copy(source, out):
                wp.copy(self.view(out), self.view(source))
            case p.Fill(out, 0.0):
                self.view(out).zero_()
            case p.Fill(out, value):
                self.view(out).fill_(value)
            case p.Assign(out, seed, "assign"):
                self.view(out).assign(p.numbers(seed, len(self.view(out))))
            case p.Assign(out, seed, "copy"):
                wp.copy(self.view(out), constant(seed, len(self.view(out))))
            case p.Assign(out, seed, "element"):
                self.view(out)[0] = p.numbers(seed, 1).item()
            case p.SetIndices(seed):
                self.indices.assign(p.indices(seed))
            case p.SetCounters(counts):
                self.counts.assign(counts)
            case p.SetLink(source, out):
                link = kernels.Link()
                link.source, link.out = self.view(source), self.view(out)
                self.links.assign([link])
            case p.FollowLink():
                wp.launch(kernels.follow_link, p.ROWS, [self.links])
            case p.MovePoints(source, points):
                wp.launch(kernels.move_points, 3, [self.view(source), self.arrays[points]])
                self.mesh.refit()
            case p.AssignPoints(points, seed):
                self.arrays[points].assign(p.numbers(seed, (3, 3)))
                self.mesh.refit()
            case p.ReplacePoints(points):
                self.mesh.points = self.arrays[points]
            case p.SampleMesh(out):
                self.launch(kernels.sample_mesh, self.mesh.id, out)
            case p.SetExtent(extent):
                self.fields.extent[None] = extent
            case p.RelaxField(source_row, target_row):
                self.fields.relax(source_row, target_row)
            case p.ScaleField(row):
                self.fields.scale(row)
            case p.Record(tape, _, body):
                with self.tapes[tape]:
                    self.run(body)
                verify(self.tapes[tape].recording.steps)
            case p.Backward(tape, loss, seeded, seed):
                grads = {view: constant([seed, n], len(view)) for n, view in enumerate(map(self.view, seeded))}
                self.tapes[tape].backward(self.arrays.get(loss), grads or None)
            case p.ZeroTape(tape):
                self.tapes[tape].zero()
            case p.ZeroGradients():
                for array in self.arrays.values():
                    array.grad.zero_()
            case p.Checkpoint(snapshots, steps):
                wp.autograd.checkpoint(lambda t: self.run(steps[t].body), len(steps), snapshots)
            case p.Capture(graph, body):
                with wp.ScopedCapture() as capture:
                    self.run(body)
                self.graphs[graph] = capture.graph
                verify(capture.graph.trace.commands)
                assert len(str(capture.graph).splitlines()) >= len(capture.graph.trace.commands)
            case p.Replay(graph):
                wp.capture_launch(self.graphs[graph])
            case p.If(counter, body, otherwise):
                wp.capture_if(self.counter(counter), lambda: self.run(body), lambda: self.run(otherwise))
            case p.While(counter, depth, body):
                self.loop(self.counter(counter), self.remaining[depth : depth + 1], body)
            case p.Jvp(inputs, outputs, seed, body):
                self.differentiate(wp.autograd.jvp, inputs, seed, body, list(map(self.named, outputs)))
            case p.Hvp(inputs, loss, seed, body):
                self.differentiate(wp.autograd.hvp, inputs, seed, body, self.arrays[loss])
            case p.TorchFunction(seed, body):
                self.torch_function(seed, body)
            case _:
                raise NotImplementedError(operation)

    def combine(self, a, b, out, via):
        if via == "struct":
            self.struct.source, self.struct.out = a, out
            wp.launch(kernels.combine_in_struct, len(out), [self.struct, b])
            return
        if via == "clone":
            a = wp.clone(a)
        elif via == "temporary":
            temporary = wp.empty(len(out), dtype=wp.float64, requires_grad=True)
            wp.launch(kernels.combine, len(out), [a, b, temporary])
            a = temporary
        wp.launch(kernels.combine, len(out), [a, b, out], record_tape=via != "unrecorded")

    def custom_sine(self, source, out, tape):
        sines = wp.zeros(len(out), dtype=wp.float64, requires_grad=True)

        def backward():
            wp.launch(kernels.accumulate_adjoint, len(out), [source, sines.grad, source.grad])

        wp.launch(kernels.accumulate, len(out), [source, sines], record_tape=False)
        tape.record_func(backward, [source, sines])
        wp.copy(out, sines)

    def loop(self, count, remaining, body):
        def iteration():
            self.run(body)
            wp.launch(kernels.count_down, 1, [remaining])

        wp.copy(remaining, count)
        wp.capture_while(remaining, iteration)

    def differentiate(self, transform, inputs, seed, body, outputs):
        directions = [constant([seed, n], p.SHAPES[name]) for n, name in enumerate(inputs)]
        results = transform(lambda: self.run(body), list(map(self.named, inputs)), directions, outputs)
        for name, result in zip(p.RESULTS, results):
            wp.copy(self.arrays[name], result)

    def torch_function(self, seed, body):
        import torch

        def function(first: kernels.Reals2d, second: kernels.Reals2d):
            inner = copy.copy(self)
            inner.arrays, inner.borrowed_rows = dict(zip(p.TENSORS, (first, second))), []
            inner.run(body)

        inputs = [torch.tensor(self.arrays[name].numpy(), requires_grad=True) for name in p.TENSORS]
        outputs = torch.stack(wp.torch_function(function, num_outputs=2, in_out_argnames=["first", "second"])(*inputs))
        outputs.backward(torch.tensor(p.numbers(seed, outputs.shape)))
        for name, tensor in zip(p.TENSORS + p.RESULTS, [*outputs.detach(), *(each.grad for each in inputs)]):
            self.arrays[name].assign(tensor.numpy())
