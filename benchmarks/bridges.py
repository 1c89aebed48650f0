"""What an operation of PyTorch costs, beside the same work in PyTorch alone: small calls, a policy, and batches."""

import importlib.util
import sys
from functools import partial

import treadle as wp
from benchmarks.measure import best_time

Floats = wp.array[float]


@wp.kernel
def cube(x: Floats, y: Floats):
    i = wp.tid()
    y[i] = x[i] * x[i] * x[i]


@wp.kernel
def bounce(state: wp.array[wp.vec2], thrust: Floats, dt: float, after: wp.array[wp.vec2]):
    i = wp.tid()
    height, speed = state[i].x, state[i].y
    for _ in range(4):
        speed += dt * (thrust[i] - 9.8 + 200.0 * wp.max(-height, 0.0))
        height += dt * speed
    after[i] = wp.vec2(height, speed)


def programs(torch):
    """For each, a function of an operation, the kernel, and its counterpart in PyTorch."""

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(context, seed):
            return 3 * seed * context.saved_tensors[0] ** 2

    def bounce_in_torch(state, thrust, dt):
        height, speed = state.unbind(1)
        for _ in range(4):
            speed = speed + dt * (thrust - 9.8 + 200.0 * torch.relu(-height))
            height = height + dt * speed
        return torch.stack([height, speed], 1)

    torch.manual_seed(0)
    policy = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    start, thrust = torch.rand(32, 2), torch.rand(1000, 32)

    def gradient(x, operation):
        return torch.autograd.grad(operation(x).sum(), x)

    def train(physics):
        state = start
        for _ in range(200):
            state = physics(state, policy(state).squeeze(1), 0.002)
        return torch.autograd.grad(state.square().sum(), policy[0].weight)

    def jacobian(physics):
        return torch.func.jacrev(physics)(start, thrust[0], 0.002)

    def ensemble(physics):
        return torch.vmap(physics, (None, 0, None))(start, thrust, 0.002)

    for size in (100, 10_000, 1_000_000):
        yield f"gradient of {size:,} cubes", partial(gradient, torch.rand(size, requires_grad=True)), cube, Cube.apply
    yield "policy through 200 steps", train, bounce, bounce_in_torch
    yield "Jacobian of a step", jacobian, bounce, bounce_in_torch
    yield "vmap of 1,000 steps", ensemble, bounce, bounce_in_torch


def main():
    import torch

    print(f"{'':30}{'Treadle, us':>13}{'PyTorch, us':>13}{'speed':>8}")
    for name, program, kernel, rival in programs(torch):
        calls = partial(program, wp.torch_function(kernel)), partial(program, rival)
        torch.testing.assert_close(calls[0](), calls[1](), rtol=1e-3, atol=1e-3)
        # They take turns, so that their ratio does not follow the load of the machine.
        ours, theirs = map(min, zip(*([best_time(call, 0.05) for call in calls] for _ in range(5))))
        print(f"{name:30}{ours * 1e6:13.0f}{theirs * 1e6:13.0f}{theirs / ours:8.2f}")


if __name__ == "__main__":
    sys.exit(main() if importlib.util.find_spec("torch") else print("This needs PyTorch."))
