"""The inversion of wave_inversion.py, with the grid's rows split over MPI ranks.

Start it with `mpiexec -n 2 python examples/wave_mpi.py`. It needs the `mpi` extra.
"""

import argparse

from tqdm import trange
from wave_inversion import SIDE, Survey, first_guess, report

import treadle as wp
from treadle import distributed


def own_survey():
    return Survey(distributed.split(SIDE), lambda pressure: distributed.exchange_halo(pressure, axis=1))


def differentiate(survey: Survey, speed: wp.array):
    """Return the misfit of rank 0's `speed`, and leave the whole gradient in that rank's `speed.grad`."""
    with wp.Tape() as tape:
        distributed.broadcast(speed)
        loss = survey.misfit(speed)
        distributed.allreduce(loss)
    distributed.backward(tape, loss)
    return loss.numpy().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=50)
    parser.add_argument("--output", default="wave_mpi.png")
    options = parser.parse_args()

    is_first = distributed.rank() == 0
    survey, (speed, optimiser), losses = own_survey(), first_guess(), []
    for _ in (progress := trange(options.iterations, desc=f"{distributed.size()} ranks", disable=not is_first)):
        losses.append(differentiate(survey, speed))
        if is_first:
            optimiser.step([speed.grad])
        speed.grad.zero_()
        progress.set_postfix(loss=losses[-1])
    if is_first:
        report(options.output, speed, losses)


if __name__ == "__main__":
    main()
