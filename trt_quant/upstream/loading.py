"""Imports Torch-TensorRT, also on a machine with no NVIDIA driver."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from trt_quant.common.context import collecting_rarely
from trt_quant.common.installed import cuda_torch_command
from trt_quant.common.quiet import quiet, quiet_native_code
from trt_quant.errors import TrtQuantError

_INSTALL = (
    "Install trt-quant with the extra 'rtx' (TensorRT-RTX, which builds on any machine) "
    "or 'tensorrt' (standard TensorRT, which builds on a GPU), but not both."
)


@contextlib.contextmanager
def _answering_gpu_queries() -> Iterator[None]:
    """Without a GPU, answer the two device queries that Torch-TensorRT 2.14 makes when it is imported."""
    if torch.cuda.is_available():
        yield
        return
    originals = torch.cuda.get_device_capability, torch.cuda.current_device
    torch.cuda.get_device_capability = lambda device=None: (0, 0)
    torch.cuda.current_device = lambda: 0
    try:
        yield
    finally:
        torch.cuda.get_device_capability, torch.cuda.current_device = originals


@contextlib.contextmanager
def _keeping_warnings_shown() -> Iterator[None]:
    """Undo it if Torch-TensorRT's import redirects the whole process's warnings to ``logging``."""
    before = warnings.showwarning
    try:
        yield
    finally:
        if warnings.showwarning is not before:
            logging.captureWarnings(False)


def _load() -> tuple[Any, Any]:
    """Return the modules ``torch_tensorrt`` and ``tensorrt`` (an alias of ``tensorrt_rtx`` under RTX)."""
    if importlib.util.find_spec("torch_tensorrt") is None:
        raise TrtQuantError("Torch-TensorRT is not installed", remedy=_INSTALL)
    try:
        with (
            collecting_rarely(),
            quiet(),
            quiet_native_code(),
            _answering_gpu_queries(),
            _keeping_warnings_shown(),
        ):
            torch_tensorrt, trt = map(importlib.import_module, ("torch_tensorrt", "tensorrt"))
    except Exception as error:
        raise TrtQuantError(
            f"Torch-TensorRT is installed, but it or TensorRT fails to import ({error})",
            remedy=_INSTALL
            if torch.version.cuda
            else f"It needs a CUDA build of torch. Run: {cuda_torch_command()}",
        ) from error
    if not torch_tensorrt.ENABLED_FEATURES.tensorrt_rtx and int(trt.__version__.split(".")[0]) < 11:
        raise TrtQuantError(
            f"TensorRT {trt.__version__} lacks layers that the engines need",
            remedy="Install trt-quant with the extra 'tensorrt', which brings TensorRT 11.",
        )
    return torch_tensorrt, trt


torch_tensorrt, trt = _load()
IS_RTX: bool = torch_tensorrt.ENABLED_FEATURES.tensorrt_rtx
