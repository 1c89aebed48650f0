"""Assembly, products and solves beside SciPy's, on a grid of numbers and on a mesh of 3x3 blocks, small and large."""

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

import treadle as wp
from benchmarks.measure import best_time
from treadle.optim import linear

PROBLEMS = {"10x10": ((10, 10), 1), "70x70": ((70, 70), 1), "300x300": ((300, 300), 1), "20x20x20, 3x3": ((20,) * 3, 3)}
ITERATIONS = 50


def triplets(shape, block):
    """Each edge of a grid couples its two ends."""
    nodes = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    ends = [np.moveaxis(nodes, axis, 0) for axis in range(len(shape))]
    a, b = (np.concatenate([grid[part].ravel() for grid in ends]) for part in (slice(None, -1), slice(1, None)))
    weights = np.random.default_rng(0).uniform(1, 2, (len(a), 1)) * [1.001, -1.0, -1.0, 1.001]
    values = weights.reshape(-1, 1, 1) * (np.eye(block) + 0.25)
    return nodes.size, np.stack([a, a, b, b], 1).ravel(), np.stack([a, b, a, b], 1).ravel(), values


def operations(shape, block):
    """For each name, Treadle's way and SciPy's."""
    count, rows, columns, values = triplets(shape, block)
    within = np.indices((block, block), np.int32)
    indices = tuple((side[:, None, None] * block + offset).ravel() for side, offset in zip((rows, columns), within))
    arrays = wp.array(rows), wp.array(columns), wp.array(values, dtype=wp.float64)

    def assemble():
        return scipy.sparse.csr_array((values.ravel(), indices))

    A, matrix = wp.sparse.bsr_from_triplets(count, count, *arrays), assemble()
    again = wp.sparse.bsr_copy(A)
    mapping = wp.sparse.bsr_set_from_triplets(again, *arrays, prune_numerical_zeros=False, build_mapping=True)
    again.nnz_sync()
    b = wp.array(load := np.random.default_rng(1).normal(size=count * block))

    def iterations(name, **options):
        """SciPy's GMRES counts cycles."""
        maxiter = ITERATIONS // options.get("restart", 1)
        return (
            lambda: getattr(linear, name)(A, b, wp.zeros_like(b), tol=0.0, maxiter=ITERATIONS, **options),
            lambda: getattr(scipy.sparse.linalg, name)(matrix, load, rtol=0.0, maxiter=maxiter, **options),
        )

    return {
        "assembly": (lambda: wp.sparse.bsr_from_triplets(count, count, *arrays), assemble),
        "mapped assembly": (lambda: wp.sparse.bsr_set_from_mapped_values(again, mapping, arrays[2]), assemble),
        "A @ x": (lambda: A @ b, lambda: matrix @ load),
        "A + A": (lambda: A + A, lambda: matrix + matrix),
        "A @ A": (lambda: A @ A, lambda: matrix @ matrix),
        "transpose": (A.transpose, lambda: matrix.T.tocsr()),
        "cg": iterations("cg"),
        "bicgstab": iterations("bicgstab"),
        "gmres": iterations("gmres", restart=25),
        "direct": (lambda: linear.direct(A, b, wp.zeros_like(b)), lambda: scipy.sparse.linalg.spsolve(matrix, load)),
    }


def main():
    print(f"{'Milliseconds':34}{'treadle':>10}{'scipy':>10}{'speed-up':>10}")
    for title, problem in PROBLEMS.items():
        for name, pair in operations(*problem).items():
            if name == "direct" and np.prod(problem[0]) > 5000:  # SciPy would take most of a minute.
                continue
            ours, theirs = (1e3 * best_time(call, 0.1) for call in pair)
            print(f"{title:16}{name:18}{ours:10.3f}{theirs:10.3f}{theirs / ours:10.2f}", flush=True)


if __name__ == "__main__":
    main()
