"""Run a workload on one engine. Each function here returns `forward`, which gives the loss, and `gradient`."""

import importlib

import numpy as np


def _joined(parts):
    return np.concatenate([np.ravel(part) for part in parts])


def with_warp_api(wp, workload, data, device):
    wp.config.quiet = True
    wp.set_device(device)
    program = workload.on_warp(wp, data)

    def clear():
        for each in (program.loss, *program.sums):
            each.zero_()

    def forward():
        clear()
        program.simulate()
        return float(program.loss.numpy()[0])

    def gradient():
        clear()
        with wp.Tape() as tape:
            program.simulate()
        tape.backward(program.loss)
        result = _joined(each.grad.numpy() for each in program.varied)
        tape.zero()
        return result

    return forward, gradient


def with_taichi_api(ti, workload, data, device):
    ti.init(arch=ti.cpu if device == "cpu" else ti.cuda, offline_cache=False)
    program = workload.on_taichi(ti, data)

    def clear():
        for each in (program.loss, *program.sums):
            each.fill(0)

    def forward():
        clear()
        program.simulate()
        return float(program.loss[None])

    def gradient():
        clear()
        with ti.ad.Tape(program.loss):
            program.simulate()
        return _joined(each.grad.to_numpy() for each in program.varied)

    return forward, gradient


def with_jax(jax, workload, data, device):
    loss = workload.on_jax(jax, data)
    platform, _, number = device.partition(":")
    arrays = jax.device_put(data, jax.devices(platform)[int(number or 0)])
    varied = [arrays.pop(name) for name in workload.VARIED]
    value, slope = jax.jit(loss), jax.jit(jax.grad(loss, tuple(range(len(varied)))))
    return lambda: float(value(*varied, **arrays)), lambda: _joined(map(np.asarray, slope(*varied, **arrays)))


ENGINES = {
    "treadle": with_warp_api,
    "treadle.taichi": with_taichi_api,
    "warp": with_warp_api,
    "taichi": with_taichi_api,
    "jax": with_jax,
}


def build(engine, workload, data, device="cpu"):
    return ENGINES[engine](importlib.import_module(engine), workload, data, device)
