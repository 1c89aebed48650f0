"""Memory lives for as long as something can reach it, and no longer."""

import gc
import os
import signal
import threading
import weakref

import numpy as np
import pytest
from gradients.support import Reals, blank, multiply, variable

import treadle as wp


@wp.struct
class Cell:
    weight: float
    values: Reals


def cell_of(values, weight=0.0):
    cell = Cell()
    cell.weight = weight
    cell.values = values
    return cell


@wp.kernel
def first_values(cells: wp.array[Cell], out: Reals):
    out[wp.tid()] = cells[wp.tid()].values[0]


def is_alive(reference):
    gc.collect()
    return reference() is not None


@pytest.mark.parametrize("holder", ["checkpoint", "record_func"])
def test_a_tape_whose_steps_refer_to_it_is_freed(holder):
    x, factor = variable([1]), variable([2])

    def record():
        with wp.Tape() as tape:
            wp.launch(multiply, 1, [x, factor])
            if holder == "checkpoint":
                wp.autograd.checkpoint(lambda t: (tape, wp.launch(multiply, 1, [x, factor])), 3)
            else:
                tape.record_func(lambda: tape, [x])
        tape.backward(x)
        return weakref.ref(tape.recording)

    assert not is_alive(record())


@pytest.mark.parametrize("write", ["fill", "assign", "copy"])
def test_an_array_of_structs_holds_only_its_present_arrays(write):
    cells, memories = wp.zeros(1, dtype=Cell), []
    for _ in range(3):
        cell = cell_of(blank(4))
        memories.append(weakref.ref(cell.values._memory))
        if write == "fill":
            cells.fill_(cell)
        elif write == "assign":
            cells.assign([cell])
        else:
            wp.copy(cells, wp.array([cell], dtype=Cell))
    del cell
    assert list(map(is_alive, memories)) == [False, False, True]


def test_structs_that_pass_through_numpy_keep_their_arrays():
    cells = wp.array([cell_of(variable([k]), k) for k in range(4)], dtype=Cell)
    records = cells.numpy()
    cells = wp.array(records[records["weight"] > 1], dtype=Cell)
    del records
    gc.collect()
    others = [variable([-1]) for _ in range(20)]  # They would take memory that had been freed.
    out = blank(2)
    wp.launch(first_values, 2, [cells, out])
    assert out.list() == [2, 3]
    assert all(other.list() == [-1] for other in others)


@pytest.mark.cpu_only("a forked child cannot use CUDA")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_can_borrow_memory_although_its_parent_was_doing_so():
    data, done = np.ones(8), threading.Event()

    def borrow():
        while not done.is_set():
            wp.array(data, dtype=wp.float64, copy=False)

    (thread := threading.Thread(target=borrow)).start()
    try:
        for _ in range(10):
            if not (child := os.fork()):
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(10)
                os._exit(wp.array(np.ones(3), dtype=wp.float64, copy=False).size)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    finally:
        done.set()
        thread.join()
