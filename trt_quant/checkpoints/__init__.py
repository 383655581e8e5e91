"""Opens models that are on disk or on the Hub: Hugging Face checkpoints and ``.pt2`` files."""

from typing import TYPE_CHECKING

from trt_quant.checkpoints.folder import resolve_folder
from trt_quant.common.imports import lazy_exports

if TYPE_CHECKING:
    from trt_quant.checkpoints.loading import from_pretrained

__all__ = ["from_pretrained", "resolve_folder"]
__getattr__ = lazy_exports(__name__, {"from_pretrained": "loading"})
