"""`autoquant`: picks a format for each weight, for the fewest bytes within an accuracy budget."""

from trt_quant.choosing.entry import autoquant, quantize_uniformly

__all__ = ["autoquant", "quantize_uniformly"]
