"""A disk cache that is damaged or cannot be written costs time, and nothing else."""

import os
from pathlib import Path

import pytest

import treadle as wp
from treadle.runtime.kernels import cache, packers


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Start from an empty cache, and list the modules that LLVM is asked to compile."""
    cache.thread_pool()
    packers.extension()
    monkeypatch.setattr(wp.config, "kernel_cache_dir", str(tmp_path))
    texts, start = [], cache.start_compiling
    monkeypatch.setattr(cache, "start_compiling", lambda text, *rest: texts.append(text) or start(text, *rest))
    return texts


def launch_new_kernel(factor):
    @wp.kernel(module="unique")
    def scale(x: wp.array[float]):
        x[wp.tid()] *= factor

    x = wp.ones(3, dtype=float)
    wp.launch(scale, 3, [x])
    assert x.numpy().tolist() == [factor] * 3


def machine_code():
    return cache.machine_code("define i32 @answer() { ret i32 42 }")


def test_code_is_compiled_once(compilations):
    assert machine_code() == machine_code()
    assert len(compilations) == 1


def test_a_changed_constant_is_not_served_stale_code(compilations):
    for factor in (2.5, 3.5, 2.5):
        launch_new_kernel(factor)
    assert len(compilations) == 2


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:]],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_file_is_replaced(compilations, tmp_path, damage):
    code = machine_code()
    [path] = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert machine_code() == machine_code() == code
    assert len(compilations) == 2


def test_a_sound_file_under_another_name_is_not_trusted(compilations, tmp_path):
    code = machine_code()
    [path] = tmp_path.iterdir()
    cache.machine_code("define i32 @answer() { ret i32 43 }")
    [other] = set(tmp_path.iterdir()) - {path}
    other.replace(path)
    assert machine_code() == code


def test_a_cache_that_cannot_be_made(compilations, tmp_path):
    (tmp_path / "file").touch()
    wp.config.kernel_cache_dir = str(tmp_path / "file" / "cache")
    launch_new_kernel(4.5)


def test_a_read_only_cache(compilations, tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    tmp_path.chmod(0o555)
    if os.access(tmp_path, os.W_OK):  # Permissions do not bind the superuser.
        monkeypatch.setattr(Path, "write_bytes", refuse)
    launch_new_kernel(5.5)
    assert not list(tmp_path.iterdir())


def test_a_full_cache_loses_its_oldest_files(compilations, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 250_000)
    (tmp_path / "notes.txt").write_bytes(bytes(300_000))
    keys = [bytes([k]) * 32 for k in (3, 2, 1, 0)]
    for age, key in enumerate(keys):
        cache.write(key, bytes(100_000))
        os.utime(tmp_path / f"{key.hex()}.treadle", (10**9 + age,) * 2)
    assert [cache.read(key) is not None for key in keys] == [False, False, True, True]
    assert (tmp_path / "notes.txt").exists()


def test_clearing_spares_other_files(compilations, tmp_path):
    machine_code()
    (tmp_path / "notes.txt").touch()
    wp.clear_kernel_cache()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
