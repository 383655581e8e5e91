"""Use Torch-TensorRT's own tools on an engine: CUDA graphs, RTX's runtime cache and its file format."""

import sys
import tempfile
from pathlib import Path

import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import trt_quant

folder = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp())
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)).eval()
quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False))
x = torch.randn(3, 64)
try:
    stock = trt_quant.compile(model, [x]).to_torch_tensorrt()
except trt_quant.TrtQuantError as error:
    sys.exit(error.cause)

import torch_tensorrt  # noqa: E402  (it fails to import where there is no GPU)

with (
    torch_tensorrt.runtime.runtime_cache(stock, str(folder / "kernels.cache")),
    torch_tensorrt.runtime.enable_cudagraphs(stock) as graphed,
):
    scores = graphed(x.cuda()).cpu()
torch_tensorrt.save(stock, str(folder / "classifier.pt2"), arg_inputs=[x.cuda()])
print(f"Largest difference from the model: {(scores - model(x)).abs().max():.1e}")
