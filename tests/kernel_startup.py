"""Runs first in the tests' processes. A fifth of their start-up goes to collecting garbage."""

import gc

gc.set_threshold(100_000)
