import pytest

import treadle.taichi as ti


@pytest.fixture(autouse=True)
def fresh_runtime(current_device):
    ti.init(arch=ti.cuda if current_device.is_cuda else ti.cpu)
    yield
    ti.reset()
