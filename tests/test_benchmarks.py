"""The benchmarks' workloads still run, and the two dialects agree on them. Nothing here looks at a time."""

import importlib
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.parametrize("name", ["heat", "network", "smoke", "splats", "springs", "volume"])
def test_a_workload_has_one_gradient_in_both_dialects_and_in_jax(name, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    build = importlib.import_module("benchmarks.engines").build
    workload = importlib.import_module(f"benchmarks.workloads.{name}")
    engines = ["treadle", "treadle.taichi", *["jax"] * bool(importlib.util.find_spec("jax"))]
    *others, expected = (build(engine, workload, workload.inputs(0.1))[1]() for engine in engines)
    for gradient in others:
        assert np.linalg.norm(gradient - expected) < 1e-4 * np.linalg.norm(expected)
