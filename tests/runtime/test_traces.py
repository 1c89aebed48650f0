"""Traces as text, and the verifier of their commands."""

import pytest
from gradients.support import add_products, blank, multiply, square, variable

import treadle as wp
from treadle.runtime.commands.command import Copy, Fill
from treadle.runtime.commands.printer import verify
from treadle.runtime.commands.traces import If, Trace
from treadle.runtime.memory.regions import Region


def test_a_tape_lists_its_commands_with_the_saves_among_them():
    x, y, loss = variable([1, 2]), blank(2), blank(1)
    with wp.Tape() as tape:
        wp.launch(square, 2, [x, y])
        x[1:].zero_()
        wp.launch(add_products, 2, [x, y, loss])
    assert str(tape).replace("%2[0:8]", "%2").splitlines() == [  # On a GPU, small saves share an allocation.
        "%1 = launch square[2](%0)",
        "%2 = move(%0[8:16])",
        "%0[8:16] = fill()",
        "%3 = launch add_products[2](%0, %1)",
    ]


def test_a_graph_lists_the_bodies_of_its_branches():
    x, factor, condition = variable([1, 2]), variable([3]), wp.ones(1, dtype=int)
    with wp.ScopedCapture() as capture:
        wp.capture_if(condition, lambda: wp.launch(multiply, 2, [x, factor]), x.zero_)
    assert str(capture.graph).splitlines() == [
        "%1 = if(%0, %1, %2)",
        "  body:",
        "    %1 = launch multiply[2](%1, %2)",
        "  body:",
        "    %1 = fill()",
    ]


def faulty_commands():
    x = blank(4)
    return {
        "leaves its allocation": Fill([Region(x._memory, x._address + 8, x._layout)]),
        "differ in shape": Copy(x[:1], x[1:]),
        "does not fit its target": Fill([x], b"1234"),
    }


@pytest.mark.parametrize("fault", ["leaves its allocation", "differ in shape", "does not fit its target"])
def test_the_verifier_finds_a_faulty_command_inside_a_branch(fault):
    branch = If(wp.ones(1, dtype=int), Trace(), Trace([faulty_commands()[fault]]))
    with pytest.raises(ValueError, match=fault):
        verify([branch])
