"""The GPUs to compile for."""

from __future__ import annotations

from treadle.backends.cpu.target import Target

OLDEST = 70
"""From here on, the threads of a warp can wait for each other, as a lock makes them do."""
OLDEST_DRIVER = 12_010
"""CUDA 12.1 brought PTX 8.1, in which a kernel can have more than 4,096 bytes of arguments."""
MAX_ARGUMENTS = 32_764
WARP = 32
LARGEST_TEAM = 256
"""The most threads that run one block. So many fit even if each has all 255 registers."""

_PTX_VERSIONS = {**dict.fromkeys((70, 75, 80, 86, 87, 89, 90), 81), 100: 86, 120: 87}
SHARED_MEMORY = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}
"""The KiB that a block can have, for compiling with no device to ask."""
ARCHITECTURES = [f"sm_{number}" for number in _PTX_VERSIONS]


class Gpu(Target):
    @property
    def capability(self) -> int:
        return int(self.cpu.removeprefix("sm_"))

    @property
    def adds_vectors(self) -> bool:
        """Whether one atomic can add two or four `float32`."""
        return self.capability >= 90

    @property
    def converts_halves(self) -> bool:
        return True


def gpu(capability: int) -> Gpu:
    return Gpu("nvptx64-nvidia-cuda", f"sm_{capability}", f"+ptx{_PTX_VERSIONS[capability]}")


def gpu_for_device(capability: int) -> Gpu:
    """The driver compiles PTX for any later GPU, and Treadle uses no instruction that is newer than sm_90."""
    return gpu(max(known for known in _PTX_VERSIONS if known <= min(capability, 90)))


def named_gpu(name: str) -> Gpu:
    if name not in ARCHITECTURES:
        raise ValueError(f"there is no GPU architecture {name!r}: choose from {', '.join(ARCHITECTURES)}")
    return gpu(int(name[3:]))
