import re

import pytest
from gradients.support import Reals, blank

import treadle as wp


@wp.kernel
def advance(state: Reals, weights: Reals, following: Reals):
    following[0] = state[0] * weights[0]


@wp.kernel
def measure(x: Reals, loss: Reals):
    loss[0] += x[0]


def simulation(steps):
    states, weights, loss = [blank(1) for _ in range(steps + 1)], blank(1), blank(1)
    with wp.Tape() as tape:
        tape.record_scope_begin("time steps")
        for t in range(steps):
            wp.launch(advance, 1, [states[t], weights, states[t + 1]])
        tape.record_scope_end()
        wp.launch(measure, 1, [states[-1], loss])
    return tape, weights


def arrows(code):
    labels = dict(re.findall(r'(n\d+) \[label="(\w*)", tooltip', code))
    return [(labels[a], labels[b]) for a, b in re.findall(r"(n\d+) -> (n\d+)", code)]


def test_repeated_steps_are_drawn_once_and_stay_connected(tmp_path):
    code = simulation(5)[0].visualize(tmp_path / "tape.dot")
    assert (tmp_path / "tape.dot").read_text() == code
    assert re.findall(r'cluster_\d+ { label="(.*?)"', code) == ["time steps", "repeated 5x"]
    steps = [("state", "advance"), ("weights", "advance"), ("advance", "following")]
    assert arrows(code) == [*steps, ("following", "measure"), ("measure", "loss")]
    assert code.count('label="following", tooltip') == 1 and code.count("{") == code.count("}")


def test_options():
    tape, weights = simulation(3)
    code = tape.visualize(simplify_graph=False, ignore_graph_scopes=True, hide_readonly_arrays=True)
    assert code.count('"advance"') == 3 and "cluster" not in code and "weights" not in code
    code = tape.visualize(hide_readonly_arrays=True, track_inputs=[weights], track_input_names=["w"])
    assert ("w", "advance") in arrows(code)
    with pytest.raises(ValueError, match="direction"):
        tape.visualize(graph_direction="up")


def test_a_label_stays_text():
    tape, weights = simulation(1)
    assert r'label="a\"]; b\\\nc"' in tape.visualize(array_labels={weights: 'a"]; b\\\nc'})


def test_an_empty_scope_is_dropped_and_an_end_needs_a_beginning():
    tape = wp.Tape()
    for name, removes in (("dropped", True), ("kept", False)):
        tape.record_scope_begin(name)
        tape.record_scope_end(remove_scope_if_empty=removes)
    assert "kept" in tape.visualize() and "dropped" not in tape.visualize()
    with pytest.raises(RuntimeError, match="no scope to end"):
        tape.record_scope_end()
