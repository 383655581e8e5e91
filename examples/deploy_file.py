"""Compile and save on any machine, then load and run where the GPU is."""

import sys
import tempfile
from pathlib import Path

import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import trt_quant

folder = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp())
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)).eval()
quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False))
compiled = trt_quant.compile(model, [trt_quant.Input(min_shape=(1, 64), max_shape=(8, 64))])
compiled.save(folder / "classifier.trtq", simulator=True)
compiled.export(folder / "classifier.plan")  # For TensorRT's own runtime.

loaded = trt_quant.load(folder / "classifier.trtq")
x = torch.randn(3, 64)
scores = loaded(x).cpu() if torch.cuda.is_available() else loaded.simulate(x)
print(f"Largest difference from the model: {(scores - model(x)).abs().max():.1e}")
