"""The most that the machine gives to kernels which do nothing else: multiply-adds, and bytes to and from memory."""

import json
import sys

import treadle as wp
from benchmarks.measure import best_time

CHAINS, ROUNDS = 12, 2048
Chains = wp.types.vector(CHAINS, float)


@wp.kernel
def multiply_and_add(x: wp.array[float]):
    a = x[wp.tid()]
    chains = Chains()
    for k in range(CHAINS):
        chains[k] = a + float(k)
    for _ in range(ROUNDS):
        chains = chains * a + Chains(a)
    x[wp.tid()] = wp.dot(chains, chains) * 0.0


@wp.kernel
def triad(a: wp.array[float], b: wp.array[float], c: wp.array[float]):
    i = wp.tid()
    a[i] = b[i] + 3.0 * c[i]


def rate(amount, kernel, arrays):
    return amount / best_time(lambda: (wp.launch(kernel, len(arrays[0]), arrays), wp.synchronize()))


def peaks(device="cpu"):
    """Operations a second, and bytes a second for arrays of 128 MB each."""
    wp.set_device(device)
    threads, floats = 1 << (14 if device == "cpu" else 20), 1 << 25
    return {
        "flops": rate(2 * CHAINS * ROUNDS * threads, multiply_and_add, [wp.zeros(threads)]),
        "bytes": rate(12 * floats, triad, [wp.ones(floats) for _ in range(3)]),
    }


if __name__ == "__main__":
    print(json.dumps(peaks(*sys.argv[1:])))
