"""What `import taichi` finds in a process that `multiprocessing` has spawned after `treadle.alias()`."""

import sys

import treadle.taichi

sys.modules[__name__] = treadle.taichi
treadle.alias()
