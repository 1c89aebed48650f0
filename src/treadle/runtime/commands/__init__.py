"""The IR above launches. Every effect is a command, submitted to a stack of handlers.

Start with `command`, then `handlers` and `executor`.
"""

from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import Stack

Stack.top = EXECUTOR
