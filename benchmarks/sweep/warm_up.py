"""Importing this runs one case. Processes that are forked afterwards share what that loaded and cached."""

import gc

import torch

from benchmarks.sweep.checkpoint import run_checkpoint
from benchmarks.sweep.generation import run_generation
from benchmarks.sweep.trial import run_case

# A pool of threads would not survive the fork.
torch.set_num_threads(1)
run_case("causal/llama", "sm89")
run_checkpoint("causal/llama", "sm89")
run_generation("causal/llama", "sm89")
gc.freeze()
