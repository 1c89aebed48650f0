"""How compile time grows with the source: CPU seconds to the first launch and to the first adjoint, with no cache."""

import importlib.util
import random
import tempfile
import time
from pathlib import Path

import treadle as wp

HEADING = """import treadle as wp
Matrix = wp.types.matrix((12, 12), float)
"""


def arithmetic(operations):
    """Lines of four operations each, on eight variables."""
    pick = random.Random(0).randrange
    lines = [f"v{k} = x * {k + 1}.0" for k in range(8)]
    for k in range(operations // 4):
        lines.append(f"v{k % 8} = v{k % 8} * v{pick(8)} + {random.Random(k).random():.3f} * (v{pick(8)} - x)")
    return [*lines, f"result = {' + '.join(f'v{k}' for k in range(8))}"]


def kernel_of(lines, dtype="float"):
    body = ["x = inputs[wp.tid()]", *lines, "outputs[wp.tid()] = result"]
    return "\n    ".join([f"@wp.kernel\ndef kernel(inputs: wp.array[{dtype}], outputs: wp.array[{dtype}]):", *body])


def calls(count, operations):
    function = "\n    ".join(["@wp.func\ndef function(x: float):", *arithmetic(operations), "return result\n"])
    return function + kernel_of(["result = x", *["result = function(result) + x"] * count])


def products(count):
    return kernel_of(["result = x", *["result = result * x"] * count], "Matrix")


SOURCES = {
    "warming up": kernel_of(arithmetic(4)),
    **{f"{count:,} operations": kernel_of(arithmetic(count)) for count in (200, 2000, 20_000)},
    "50 calls of 600 operations": calls(50, 600),
    **{f"{count} products of 12 x 12": products(count) for count in (2, 20)},
}


def compile_times(source, path):
    path.write_text(HEADING + source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    start = time.process_time()
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    arrays = [wp.zeros(64, dtype=each.dtype, requires_grad=True) for each in module.kernel.types]
    wp.launch(module.kernel, 64, arrays)
    middle = time.process_time()
    with wp.Tape() as tape:
        wp.launch(module.kernel, 64, arrays)
    tape.backward()
    return middle - start, time.process_time() - middle


def main():
    print(f"{'':30}{'forward s':>10}{'adjoint s':>10}")
    with tempfile.TemporaryDirectory() as folder:
        wp.config.kernel_cache_dir = folder
        for number, (name, source) in enumerate(SOURCES.items()):
            forward, adjoint = compile_times(source, Path(folder, f"source{number}.py"))
            if number:
                print(f"{name:30}{forward:10.2f}{adjoint:10.2f}", flush=True)


if __name__ == "__main__":
    main()
