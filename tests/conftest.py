"""Keep the tests' machine code out of the user's kernel cache. Setting TREADLE_CACHE_PATH keeps it between runs."""

import os
import tempfile

import pytest

pytest.register_assert_rewrite("differences", "ir_text", "running")
pytest_plugins = ["devices"]


def pytest_configure(config):
    # Parallel workers and subprocesses inherit the variable, so they share the one folder.
    if not os.environ.get("TREADLE_CACHE_PATH"):
        folder = tempfile.TemporaryDirectory(prefix="treadle-tests-", ignore_cleanup_errors=True)
        os.environ["TREADLE_CACHE_PATH"] = folder.name
        config.add_cleanup(folder.cleanup)


def pytest_addoption(parser):
    parser.addoption("--seeds", default="0:6", help="FIRST:END, the range of seeds for the tests on random programs")
    parser.addoption("--samples", type=int, default=5000, help="points in each range where an ulp error is measured")


def pytest_generate_tests(metafunc):
    if "program_seed" in metafunc.fixturenames:
        metafunc.parametrize("program_seed", range(*map(int, metafunc.config.getoption("seeds").split(":"))))
