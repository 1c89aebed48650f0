"""Sharing memory with no library but NumPy."""

import subprocess
import sys

import numpy as np
import pytest
from shared_kernels import add_squares

import treadle as wp


def test_neither_library_is_imported_unasked():
    code = "import sys, treadle; treadle.from_dlpack(treadle.ones(1)); assert not {'torch', 'jax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_array_interface_and_dlpack_with_numpy():
    shared = wp.array(np.arange(12.0).reshape(4, 3), wp.vec3d)[::2]
    assert shared.__array_interface__["data"][0] == np.from_dlpack(shared).ctypes.data == shared.ptr
    assert wp.from_dlpack(np.asarray(shared), wp.vec3d).strides == shared.strides
    frozen = np.broadcast_to(np.ones(1, np.float32), 1)
    with pytest.raises(TypeError, match="read-only"):
        wp.launch(add_squares, 1, [wp.ones(1), wp.from_dlpack(frozen)])
    capsule = wp.to_dlpack(shared)
    wp.from_dlpack(capsule)
    with pytest.raises(TypeError, match="not been used"):
        wp.from_dlpack(capsule)


def test_what_an_old_numpy_does_not_export():
    flags = np.array([True, False])
    shared = wp.from_dlpack(wp.to_dlpack(wp.from_dlpack(flags)))
    shared[1:].fill_(True)
    assert shared.dtype is wp.bool and flags.all()


def test_python_integers_have_64_bits_on_every_system():
    assert wp.array([1, 2]).dtype is wp.array([[1], [2]]).dtype is wp.int64
    assert wp.array([np.int32(1)]).dtype is wp.int32
