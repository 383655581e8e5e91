"""Notices a CUDA error that lasts, after which only a new process can use the GPU."""

from __future__ import annotations

import logging
import os

import torch

_logger = logging.getLogger(__name__)


class Health:
    """Whether a server's model can still run.

    Attributes:
        has_failed: Once true, it stays so.
    """

    def __init__(self, simulate: bool) -> None:
        self._simulate, self.has_failed = simulate, False

    def check(self) -> None:
        """Call it where the model runs. A lack of memory passes; an illegal access fails every later call."""
        try:
            if not self._simulate:
                torch.cuda.synchronize()
        except RuntimeError:
            _logger.exception("The GPU has failed, so the server stops")
            self.has_failed = True

    def exit_if_failed(self) -> None:
        """End a worker of TorchServe or Triton, which would catch any exception and go on."""
        if self.has_failed:
            os._exit(1)
