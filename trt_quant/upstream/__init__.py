"""Every use of Torch-TensorRT's private names, and every patch of another library.

Importing `torch_tensorrt`, `trt` or `IS_RTX` from here loads Torch-TensorRT, with or without a GPU. The
patches need no TensorRT. Each is undone when its block ends, and ``tests/upstream/test_patches.py`` fails
once one is needless.
"""

from typing import TYPE_CHECKING

from trt_quant.common.imports import lazy_exports

if TYPE_CHECKING:
    from trt_quant.upstream.loading import IS_RTX, torch_tensorrt, trt

__all__ = ["IS_RTX", "torch_tensorrt", "trt"]

__getattr__ = lazy_exports(__name__, dict.fromkeys(__all__, "loading"))
