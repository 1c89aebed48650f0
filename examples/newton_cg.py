"""Find a plate's conductivity from how heat spreads in it, by SciPy's Newton-CG with Hessian-vector products."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize
from tqdm import tqdm

import treadle as wp

SIZE, STEPS, STEPS_PER_PHOTO = 32, 40, 10
Plate = wp.array2d[wp.float64]


@wp.func
def inflow(heat: Plate, log_conductivity: Plate, i: int, j: int, k: int, m: int):
    """What flows in a step from cell (k, m) to cell (i, j). The plate's edges wrap around."""
    conductivity = wp.exp(0.5 * (log_conductivity[i, j] + log_conductivity[k, m]))
    return 0.25 * conductivity / (conductivity + 4.0) * (heat[k, m] - heat[i, j])  # The cap keeps a step stable.


@wp.kernel
def diffuse(heat: Plate, log_conductivity: Plate, later: Plate):
    i, j = wp.tid()
    total = heat[i, j]
    for k, m in ((i - 1, j), ((i + 1) % SIZE, j), (i, j - 1), (i, (j + 1) % SIZE)):
        total += inflow(heat, log_conductivity, i, j, k, m)
    later[i, j] = total


@wp.kernel
def add_misfit(heat: Plate, photo: Plate, loss: wp.array[wp.float64]):
    i, j = wp.tid()
    loss[0] += (heat[i, j] - photo[i, j]) ** 2.0


@wp.kernel
def add_roughness(field: Plate, loss: wp.array[wp.float64]):
    i, j = wp.tid()
    loss[0] += 1e-5 * ((field[i, j] - field[i - 1, j]) ** 2.0 + (field[i, j] - field[i, j - 1]) ** 2.0)


def plate(values):
    return wp.array(np.reshape(values, (SIZE, SIZE)), dtype=wp.float64, requires_grad=True)


def simulate(start, log_conductivity):
    """Yield the heat at the time of each photo. Two buffers trade places."""
    heat, later = plate(start), plate(start)
    for step in range(1, STEPS + 1):
        wp.launch(diffuse, (SIZE, SIZE), [heat, log_conductivity, later])
        heat, later = later, heat
        if step % STEPS_PER_PHOTO == 0:
            yield heat


class Problem:
    def __init__(self, truth):
        self.start = np.random.default_rng(0).normal(size=(SIZE, SIZE))
        self.photos = [wp.clone(heat, requires_grad=False) for heat in simulate(self.start, plate(truth))]

    def loss(self, log_conductivity):
        loss = wp.zeros(1, dtype=wp.float64, requires_grad=True)
        for heat, photo in zip(simulate(self.start, log_conductivity), self.photos):
            wp.launch(add_misfit, (SIZE, SIZE), [heat, photo, loss])
        wp.launch(add_roughness, (SIZE, SIZE), [log_conductivity, loss])
        return loss

    def loss_and_gradient(self, guess):
        log_conductivity = plate(guess)
        with wp.Tape() as tape:
            loss = self.loss(log_conductivity)
        tape.backward(loss)
        return loss.numpy()[0], log_conductivity.grad.numpy().ravel()

    def hessian_times(self, guess, vector):
        [product] = wp.autograd.hvp(self.loss, inputs=[plate(guess)], vectors=[plate(vector)])
        return product.numpy().ravel()


def draw(truth, found, losses, path):
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    for axes, field, title in [(left, truth, "True log conductivity"), (middle, found, "Found from four photos")]:
        axes.imshow(field.reshape(SIZE, SIZE), cmap="coolwarm", vmin=-1.2, vmax=1.2)
        axes.set(title=title, xticks=[], yticks=[])
    right.semilogy(losses, marker="o")
    right.set(title="Loss", xlabel="Newton step")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=15, help="the most Newton steps to take")
    parser.add_argument("--output", default="newton_cg.png")
    options = parser.parse_args()

    y, x = np.mgrid[:SIZE, :SIZE] / SIZE
    truth = 1.0 * (abs(np.hypot(x - 0.4, y - 0.4) - 0.22) < 0.06) - 1.0 * (abs(x + y - 1.5) < 0.08)
    problem, guess = Problem(truth), np.zeros(SIZE * SIZE)
    losses = [problem.loss_and_gradient(guess)[0]]
    with tqdm(total=options.iterations, unit="step") as progress:

        def note(guess):
            losses.append(problem.loss_and_gradient(guess)[0])
            progress.set_postfix(loss=f"{losses[-1]:.3g}", refresh=False)
            progress.update()

        result = minimize(
            problem.loss_and_gradient,
            guess,
            method="Newton-CG",
            jac=True,
            hessp=problem.hessian_times,
            callback=note,
            options={"maxiter": options.iterations},
        )
    draw(truth, result.x, losses, options.output)
    print(f"The loss went from {losses[0]:.4g} to {losses[-1]:.4g}")


if __name__ == "__main__":
    main()
