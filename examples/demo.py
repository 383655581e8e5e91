"""Quantizes a sentence encoder to INT8, builds a TensorRT plan, and checks both. It needs no GPU."""

import logging
import sys
from pathlib import Path
from pydoc_data.topics import topics

import rich
import torch

import trt_quant

# Without a terminal for the progress bar, log each stage.
logging.basicConfig(format="%(message)s")
logging.getLogger("trt_quant.progress").setLevel(logging.INFO)

print("Loading PyTorch and MiniLM", file=sys.stderr)
model = trt_quant.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
# Paragraphs of Python's manual stand in for your own texts.
paragraphs = [text for topic in topics.values() for text in topic.split("\n\n") if len(text) > 200]
small = trt_quant.quantize(model, "w8a8", paragraphs[:32])

tokens = trt_quant.Input(min_shape=(1, 1), opt_shape=(8, 128), max_shape=(32, 256), dtype=torch.int64)
shapes = {"input_ids": tokens, "attention_mask": tokens}
compiled = trt_quant.compile(small, kwarg_inputs=shapes, compare_fp16=True)
plan = Path(sys.argv[1] if len(sys.argv) > 1 else "demo.plan")
plan.write_bytes(compiled.engines[0].plan)

ids = torch.randint(1000, 20000, (2, 16))
verification = trt_quant.verify(small, compiled, (), {"input_ids": ids, "attention_mask": ids.sign()})
unseen = [
    "The ferry leaves the harbour at six, whatever the weather does.",
    "Add the flour slowly, and stop stirring as soon as the lumps are gone.",
    "Prices rose in spring, but wages did not follow until the winter.",
    "Her first novel was refused eleven times and then sold a million copies.",
]
quality = trt_quant.evaluate(compiled, model, unseen, simulate=not torch.cuda.is_available())

rich.print(compiled.report, "", verification, "", quality)
print(f"Wrote the plan to {plan}")
sys.exit(not verification.passed)
