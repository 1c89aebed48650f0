"""Loops that become axes of a launch must leave what Python's loops would, wherever their order matters."""

import random
import runpy

import numpy as np

import treadle.taichi as ti

SIDE = 12


def random_nest(rng):
    """Each parallel `i` keeps to its own plane, so every order of them gives one result."""

    def element():
        index = rng.choices(
            ["j", "j", "j", "k", "k", "k", "j - 1", "k + 1", "n", "2", "j // 2", f"{SIDE - 1} - k"], k=2
        )
        return f"{rng.choice('aab')}[i, {', '.join(['j', 'k'] if rng.random() < 0.4 else index)}]"

    def statement():
        source = rng.choice([element(), element(), "first"])
        return f"{element()} {rng.choice(['=', '=', '+='])} ({source} * 3 + j + k) % 101"

    return [
        *["ti.loop_config(serialize=True)"] * rng.randrange(2),
        "for i in range(9):",
        f"    first = {rng.choice(['i', 'i', 'b[i, n, 1]'])}",
        f"    for j in range(1, {SIDE}):",
        f"        for k in range(n + {SIDE - 4}):",
        *(f"            {statement()}" for _ in range(rng.randint(1, 2))),
    ]


def test_nests_of_loops(program_seed, tmp_path):
    rng = random.Random(program_seed)
    lines = [line for _ in range(4) for line in random_nest(rng)]
    heading = "@ti.kernel\ndef run(a: ti.template(), b: ti.template(), n: int):"
    (path := tmp_path / "program.py").write_text(text := "\n    ".join([heading, *lines]))
    exec("\n    ".join(["def twin(a, b, n):", *(line for line in lines if "loop_config" not in line)]), names := {})
    arrays = np.random.default_rng(program_seed).integers(100, size=(2, 9, SIDE, SIDE))
    fields = [ti.field(int, values.shape) for values in arrays]
    for field, values in zip(fields, arrays):
        field.from_numpy(values)
    runpy.run_path(str(path), {"ti": ti})["run"](*fields, 3)
    names["twin"](*arrays, 3)
    np.testing.assert_array_equal([field.to_numpy() for field in fields], arrays, err_msg=text)
