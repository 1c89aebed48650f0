"""What an operation on arrays of 100 floats costs, beside NumPy's and, if that is installed, PyTorch's."""

import importlib.util
import timeit

import numpy as np

import treadle as wp

# Treadle's, NumPy's and PyTorch's
OPERATIONS = [
    ("wp.empty(100)", "np.empty(100, np.float32)", "torch.empty(100)"),
    ("wp.zeros(100)", "np.zeros(100, np.float32)", "torch.zeros(100)"),
    ("wp.array(host)", "np.array(host)", "torch.tensor(host)"),
    ("wp.clone(a)", "a.copy()", "a.clone()"),
    ("a + b",) * 3,
    ("2.0 * a",) * 3,
    ("wp.map(wp.add, a, b, out=c)", "np.add(a, b, out=c)", "torch.add(a, b, out=c)"),
    ("wp.sin(a)", "np.sin(a)", "torch.sin(a)"),
    ("a.sum()",) * 3,
    ("a.mean()",) * 3,
    ("wp.utils.array_sum(a)", "a.sum()", "a.sum().item()"),
    ("wp.utils.array_inner(a, b)", "a @ b", "(a @ b).item()"),
]


def microseconds(statement, names):
    return min(timeit.repeat(statement, globals=names, number=200, repeat=30)) * 1e6 / 200


def main():
    host = np.ones(100, np.float32)
    modules, makers = {"wp": wp, "np": np}, {"treadle": wp.array, "numpy": np.array}
    if importlib.util.find_spec("torch"):
        modules["torch"] = importlib.import_module("torch")
        makers["torch"] = modules["torch"].tensor
    scopes = [modules | {"host": host} | {name: make(host) for name in "abc"} for make in makers.values()]
    print(f"{'Microseconds':30}{''.join(f'{name:>10}' for name in makers)}")
    for statements in OPERATIONS:
        times = map(microseconds, statements, scopes)
        print(f"{statements[0]:30}{''.join(f'{time:10.2f}' for time in times)}")


if __name__ == "__main__":
    main()
