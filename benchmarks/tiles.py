"""Tiles beside NumPy, Warp and a plain kernel, in one run. Run `python benchmarks/tiles.py`.

Leave OPENBLAS_NUM_THREADS and its like unset, so that NumPy uses every core. Warp is left out if it is not installed.
"""

import argparse
import importlib
import importlib.util
import time

import numpy as np

import treadle

TILE, ROW, BLOCK_DIM, SYSTEMS = 32, 256, 64, 1024


def best_time(call, seconds=1.5):
    call()
    time.sleep(0.2)  # Let the workers of whatever ran before stop spinning.
    times = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def product(wp, a, b):
    """Return functions for the forward and the backward pass of `a @ b`, having checked both."""

    @wp.kernel
    def multiply(a: wp.array2d[float], b: wp.array2d[float], c: wp.array2d[float]):
        i, j = wp.tid()
        total = wp.tile_zeros((TILE, TILE), dtype=float)
        for k in range(a.shape[1] // TILE):
            left = wp.tile_load(a, (TILE, TILE), (i * TILE, k * TILE))
            right = wp.tile_load(b, (TILE, TILE), (k * TILE, j * TILE))
            wp.tile_matmul(left, right, total)
        wp.tile_store(c, total, (i * TILE, j * TILE))

    arrays = [wp.array(each, device="cpu", requires_grad=True) for each in (a, b, np.zeros_like(a))]
    seed = wp.array(a, device="cpu")

    def forward():
        wp.launch_tiled(multiply, dim=(len(a) // TILE,) * 2, inputs=arrays, block_dim=BLOCK_DIM, device="cpu")

    def backward():
        tape.backward(grads={arrays[2]: seed})

    with wp.Tape() as tape:
        forward()
    backward()
    for found, expected in zip((arrays[2], arrays[0].grad, arrays[1].grad), (a @ b, a @ b.T, a.T @ a)):
        np.testing.assert_allclose(found.numpy(), expected, rtol=1e-4)
    return forward, backward


def sums(wp, values):
    """Return functions that add up `values`: by tiles, and by one atomic add for each element."""

    @wp.kernel
    def by_tiles(x: wp.array[float], total: wp.array[float]):
        wp.tile_atomic_add(total, wp.tile_sum(wp.tile_load(x, ROW, wp.tid() * ROW)))

    @wp.kernel
    def by_threads(x: wp.array[float], total: wp.array[float]):
        wp.tile_atomic_add(total, wp.tile_sum(wp.tile(x[wp.tid()])))

    @wp.kernel
    def plainly(x: wp.array[float], total: wp.array[float]):
        wp.atomic_add(total, 0, x[wp.tid()])

    arrays = [wp.array(values, device="cpu"), wp.zeros(1, dtype=float, device="cpu")]
    runs = {
        "plain kernel": lambda: wp.launch(plainly, values.size, arrays),
        "tile_load": lambda: wp.launch_tiled(by_tiles, values.size // ROW, arrays, block_dim=BLOCK_DIM),
        "tile of the threads' values": lambda: wp.launch(by_threads, values.size, arrays, block_dim=ROW),
    }
    for run in runs.values():
        arrays[1].zero_()
        run()
        np.testing.assert_allclose(arrays[1].numpy(), values.sum(dtype=np.float64), rtol=1e-3)
    return runs


def small_systems(wp, matrices, vectors):
    """Return a function that solves one positive definite system in each block, having checked it."""
    n = vectors.shape[1]

    @wp.kernel
    def solve(a: wp.array3d[float], b: wp.array2d[float], x: wp.array2d[float]):
        k = wp.tid()
        factor = wp.tile_cholesky(wp.tile_load(a[k], (n, n)))
        wp.tile_store(x[k], wp.tile_cholesky_solve(factor, wp.tile_load(b[k], n)))

    arrays = [wp.array(each, device="cpu") for each in (matrices, vectors, np.zeros_like(vectors))]

    def run():
        wp.launch_tiled(solve, dim=len(vectors), inputs=arrays, block_dim=BLOCK_DIM, device="cpu")

    run()
    np.testing.assert_allclose(np.einsum("kij,kj->ki", matrices, arrays[2].numpy()), vectors, atol=1e-4)
    return run


def report(name, seconds, ratio=""):
    print(f"  {name:30}{1e3 * seconds:9.3f} ms   {ratio}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=768, help=f"of the matrices: a multiple of {TILE}")
    parser.add_argument("--without-warp", action="store_true")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    warp = None
    if not options.without_warp and importlib.util.find_spec("warp"):
        warp = importlib.import_module("warp")
        warp.config.quiet = True

    a, b = rng.random((2, options.size, options.size), dtype=np.float32)
    print(f"A float32 product of {options.size} x {options.size}, from tiles of {TILE} x {TILE}")
    forward, backward = map(best_time, product(treadle, a, b))
    numpy = best_time(lambda: a @ b)
    report("NumPy", numpy)
    report("Treadle", forward, f"{numpy / forward:.0%} of NumPy's speed")
    report("Treadle, backward pass", backward, f"{backward / forward:.2f} times the forward pass")
    if warp:
        seconds = best_time(product(warp, a, b)[0])
        report("Warp", seconds, f"Treadle is {seconds / forward:.1f} times as fast")

    for n in (6, 30):
        print(f"{SYSTEMS:,} float32 systems of {n} x {n}, by Cholesky factors")
        roots, vectors = rng.random((SYSTEMS, n, n), dtype=np.float32), rng.random((SYSTEMS, n), dtype=np.float32)
        matrices = roots @ roots.transpose(0, 2, 1) + n * np.eye(n, dtype=np.float32)
        ours = best_time(small_systems(treadle, matrices, vectors), 0.5)
        report("Treadle", ours)
        if warp:
            seconds = best_time(small_systems(warp, matrices, vectors), 0.5)
            report("Warp", seconds, f"Treadle is {seconds / ours:.1f} times as fast")

    for count in (2**18, 2**22):
        print(f"A sum of {count:,} float32, in tiles of {ROW}")
        times = {name: best_time(run) for name, run in sums(treadle, rng.random(count, dtype=np.float32)).items()}
        for name, seconds in times.items():
            report(name, seconds, f"{seconds / times['plain kernel']:.2f} times the plain kernel")


if __name__ == "__main__":
    main()
