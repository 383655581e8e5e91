"""`verify`: holds an engine's network against the user's model, layer by layer."""

from trt_quant.verification.comparing import verify
from trt_quant.verification.result import LayerCheck, LayerError, Verification

__all__ = ["LayerCheck", "LayerError", "Verification", "verify"]
