"""Each example runs for a moment, as a user would start it. tests/distributed runs the one that needs MPI."""

import importlib.util
import re
import runpy
import sys
from pathlib import Path

import matplotlib.image
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPTS = sorted(set(EXAMPLES.glob("*.py")) - {EXAMPLES / "wave_mpi.py"})


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_the_loss_falls_and_a_picture_is_written(script, tmp_path, monkeypatch, capsys):
    if "import torch" in script.read_text("utf-8") and not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")
    monkeypatch.setattr(sys, "argv", [str(script), "--iterations", "3", "--output", str(tmp_path / "picture.png")])
    runpy.run_path(str(script), run_name="__main__")
    output, progress = capsys.readouterr()
    first, last = map(float, re.search(r"went from ([-+.e\d]*\d) to ([-+.e\d]*\d)", output).groups())
    assert last < first and "%|" in progress
    assert matplotlib.image.imread(tmp_path / "picture.png").std() > 0.05


def test_the_tutorial_runs():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbclient.execute(nbformat.read(EXAMPLES / "tutorial.ipynb", as_version=4))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert "out of bounds" in outputs[-1].text and "-2.0 * v[i]" in outputs[-1].text
