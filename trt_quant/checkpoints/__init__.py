"""Loads quantized Hugging Face checkpoints as models with packed weights."""

from trt_quant.checkpoints.folder import resolve_folder
from trt_quant.checkpoints.loading import from_pretrained

__all__ = ["from_pretrained", "resolve_folder"]
