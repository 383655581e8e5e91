"""Compile in place with torch.compile. The backend is found by its name, with no import."""

import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)).eval()
quantize_(model.to(device), Int8WeightOnlyConfig(set_inductor_config=False))

fast = torch.compile(model, backend="trt_quant", options={"simulate": device == "cpu"})
x = torch.randn(3, 64, device=device)
print(f"Largest difference from the model: {(fast(x) - model(x)).abs().max():.1e}")
