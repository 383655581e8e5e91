"""Stand-ins for a recipe, in a module that a new process imports quickly."""

import os
import time

from trt_quant.selftest.worker import PASSED, Outcome


def troubled(name, on_step):
    on_step(Outcome(name, step="build"))
    if name == "crashes":
        os._exit(7)
    time.sleep(600 * (name == "hangs"))
    return Outcome(name, PASSED)
