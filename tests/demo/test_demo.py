import re
import sys

import matplotlib.image
import pytest
from differences import finite_differences

import treadle as wp
from treadle.demo import main
from treadle.demo.simulation import simulate


def test_the_loss_falls_and_a_picture_is_written(tmp_path, capsys):
    assert main(["--iterations", "15", "--output", str(tmp_path / "throw.png")]) == 0
    losses = [float(loss) for loss in re.findall(r"   loss +([\d.]+)", capsys.readouterr().out)]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] / 10
    assert matplotlib.image.imread(tmp_path / "throw.png").std() > 0.05


def test_without_matplotlib_there_is_only_no_picture(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["--iterations", "1", "--output", str(tmp_path / "throw.png")]) == 0
    assert "`plot` extra" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_a_picture_that_cannot_be_written_is_reported(tmp_path, capsys):
    assert main(["--iterations", "1", "--output", str(tmp_path / "missing" / "throw.png")]) == 1
    assert "Cannot write the picture" in capsys.readouterr().err


def test_the_gradient_of_a_throw_matches_finite_differences():
    start = [[2.0, 0.0, 9.0], [0.5, 1.0, 1.0]]  # It ends in the air: a landing puts kinks between the differences.
    throw = wp.array(start, dtype=wp.vec3, requires_grad=True)
    with wp.Tape() as tape:
        loss = simulate(throw)
    tape.backward(loss)
    [expected] = finite_differences(lambda at: simulate(wp.array(at, dtype=wp.vec3)).numpy()[0], start, step=0.02)
    assert throw.grad.numpy() == pytest.approx(expected, abs=1e-3)
