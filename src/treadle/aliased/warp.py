"""What `import warp` finds in a process that `multiprocessing` has spawned after `treadle.alias()`."""

import sys

import treadle

sys.modules[__name__] = treadle
treadle.alias()
