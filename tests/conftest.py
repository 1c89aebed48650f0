"""Keep the tests' machine code out of the user's kernel cache. Setting TREADLE_CACHE_PATH keeps it between runs."""

import os
import tempfile

import pytest

pytest.register_assert_rewrite("differences")


def pytest_configure(config):
    # Parallel workers and subprocesses inherit the variable, so they share the one folder.
    if not os.environ.get("TREADLE_CACHE_PATH"):
        folder = tempfile.TemporaryDirectory(prefix="treadle-tests-")
        os.environ["TREADLE_CACHE_PATH"] = folder.name
        config.add_cleanup(folder.cleanup)
