"""The devices, behind one interface. Start with `device`. CUDA starts when a GPU is first asked for."""

from collections.abc import Sequence

from treadle.runtime.devices.cpu.device import CpuDevice
from treadle.runtime.devices.device import Device, register


def _find_gpus() -> Sequence[Device]:
    from treadle.runtime.devices.cuda.device import find_devices

    return find_devices()


CPU = CpuDevice()
register(CPU, _find_gpus)
