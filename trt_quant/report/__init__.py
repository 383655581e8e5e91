"""The compilation report. Nothing that this package imports loads torch."""

from trt_quant.report.layer import Advice, Fallback, LayerReport
from trt_quant.report.report import Report

__all__ = ["Advice", "Fallback", "LayerReport", "Report"]
