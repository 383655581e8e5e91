"""Runs first in each Python process that a test starts: conftest.py puts this folder on their path.

Collecting garbage among the objects of torch and transformers takes seconds at import, and again at exit.
"""

import atexit
import gc

gc.set_threshold(500_000)
atexit.register(gc.freeze)
