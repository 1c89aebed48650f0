import pytest

import treadle.taichi as ti


@pytest.fixture(autouse=True)
def fresh_runtime():
    ti.init(arch=ti.cpu)
    yield
    ti.reset()
