"""Run a kernel and its adjoint on a GPU and on the CPU."""

import numpy as np

import treadle as wp


def gradient(kernel, device, dim, x, *others, outputs=None):
    """The output and the gradient of its weighted sum."""
    x, y = (
        wp.array(x, wp.float64, device=device, requires_grad=True),
        wp.zeros(outputs or dim, wp.float64, device, True),
    )
    with wp.Tape() as tape:
        wp.launch(kernel, dim, [x, *(each.to(device) if hasattr(each, "to") else each for each in others), y])
    values = y.numpy().copy()
    tape.backward(grads={y: wp.array(np.arange(1.0, y.size + 1), device=device)})
    return values, x.grad.numpy()


def assert_as_on_the_cpu(kernel, gpu, *args, **options):
    for got, expected in zip(gradient(kernel, gpu, *args, **options), gradient(kernel, "cpu", *args, **options)):
        np.testing.assert_allclose(got, expected, rtol=1e-11)


def shapes_of(driver, name):
    return [launch[1:3] for launch in driver.launches if launch[0] == f"treadle_{name}"]


def waits_of(driver):
    return sum(count for name, count in driver.calls.items() if "Synchronize" in name or "DtoH" in name)


def replay_as_one_graph(driver, graph):
    driver.calls.clear()
    wp.capture_launch(graph)
    assert set(driver.calls) == {"cuCtxGetCurrent", "cuGraphLaunch"} and driver.calls["cuGraphLaunch"] == 1, (
        driver.calls
    )
