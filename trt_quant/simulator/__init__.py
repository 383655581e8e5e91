"""Evaluates a snapshot of a TensorRT network on the CPU.

Only ``trt_quant.simulator.capture``, which takes the snapshot, needs TensorRT.
"""

from trt_quant.simulator.evaluation import Simulation, run
from trt_quant.simulator.network import Layer, Network, TensorType

__all__ = ["Layer", "Network", "Simulation", "TensorType", "run"]
