import re
import runpy
from pathlib import Path

import pytest

import treadle as wp
from treadle.runtime.api.explain import STAGES


@wp.kernel
def settle(x: wp.array[float], links: wp.array[int], steps: int, out: wp.array[float]):
    i = wp.tid()
    y = x[links[i]]
    for _ in range(steps):
        y = wp.sin(y)
    out[i] = y


@pytest.mark.parametrize("stage", [stage for stage in STAGES if stage != "ptx"])
def test_every_stage_is_text_about_the_kernel(stage):
    assert "settle" in (text := wp.explain(settle, stage)) or "kernel" in text


def test_the_report_names_each_access_and_what_is_saved():
    forward, backward = (wp.explain(settle, "report", adjoint) for adjoint in (False, True))
    assert "load x: gathered or scattered, except where the indices are consecutive\n      y = x[links[i]]" in forward
    assert "store out: wide\n      out[i] = y" in forward
    assert "are consecutive, into a private buffer for each core" in backward
    assert "1 value kept for each iteration\n      for _ in range(steps):" in backward


@pytest.mark.parametrize("arch, register", [("avx512", "zmm"), ("avx2", "ymm"), ("x86-64", "xmm"), ("neon", ".4s")])
def test_assembly_for_another_machine(arch, register):
    assert register in wp.explain(settle, "asm", adjoint=True, arch=arch)


@pytest.mark.parametrize(
    "arguments, fact",
    [(("parse",), "no stage 'parse'"), (("asm", False, "z80"), "no architecture 'z80'"), (("sink", True), "before")],
)
def test_what_cannot_be_explained(arguments, fact):
    with pytest.raises(ValueError, match=fact):
        wp.explain(settle, *arguments)


def test_the_listings_in_the_manual_are_what_it_prints(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text("utf-8")
    (script := tmp_path / "page.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    kernel = runpy.run_path(str(script))["settle"]
    stages = [("frontend",), ("ir",), ("ir", True), ("report", True, "avx2")]
    for stage, listing in zip(stages, re.findall(r"```text\n(.*?)\n```", page, re.DOTALL), strict=True):
        assert wp.explain(kernel, *stage).rstrip().endswith(listing)
