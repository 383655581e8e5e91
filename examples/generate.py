"""Compile a language model in INT4, save it with its tokenizer, and continue two texts."""

import sys
import tempfile
from pathlib import Path

import torch

import trt_quant

folder = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp())
source = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
compiled = trt_quant.compile_language_model(source, quantize="int4", max_batch=2, max_length=128)
compiled.save(folder / "model.trtq", simulator=True)

loaded = trt_quant.load(folder / "model.trtq")
prompts = ["Once upon a time", "The best way to learn a language is"]
texts = loaded.generate(prompts, max_new_tokens=12, simulate=not torch.cuda.is_available())
for prompt, text in zip(prompts, texts, strict=True):
    print(prompt + text)
