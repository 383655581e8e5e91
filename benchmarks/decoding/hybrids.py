"""A hybrid's traffic for one token, and its compile time against a Llama with as many weights."""

from __future__ import annotations

import os
from typing import Any

import torch
import transformers

import trt_quant
from trt_quant.api.compiled import artifact_of
from trt_quant.formats import PackedWeight
from trt_quant.generation.kv_cache import UPDATED, specs_of

_FOUR_LAYERS = {"num_hidden_layers": 4, "vocab_size": 2048, "bos_token_id": 1, "eos_token_id": 2}
_TOKENS = torch.arange(3, 19)[None]

# Three recurrent layers and one with attention, at each model's real width.
HYBRIDS: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "Granite-4.0-H-350M": {
        "model_type": "granitemoehybrid",
        "hidden_size": 768,
        "shared_intermediate_size": 2048,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "num_local_experts": 0,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    },
    "LFM2-350M": {
        "model_type": "lfm2",
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "num_attention_heads": 16,
        "layer_types": ["conv"] * 3 + ["full_attention"],
    },
}


def _model(sizes: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**_FOUR_LAYERS | sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _llama_like(model: Any) -> Any:
    """Return a Llama of the same width, whose MLP makes up the same number of weights."""
    width = model.config.hidden_size
    sizes = {"model_type": "llama", "hidden_size": width, "num_attention_heads": width // 64}
    sizes |= {"num_key_value_heads": 4, "intermediate_size": 128}
    missing = model.num_parameters() - _model(sizes).num_parameters()
    return _model(sizes | {"intermediate_size": 128 * (1 + round(missing / (4 * 3 * width * 128)))})


def _compiled(model: Any, recipe: str, length: int) -> tuple[Any, Any, float]:
    """Return the quantized model, its compiled form, and the CPU seconds of compiling, the builder's too."""
    quantized, before = trt_quant.quantize(model, recipe, [_TOKENS]), sum(os.times()[:4])
    target = None if torch.cuda.is_available() else "sm120"
    compiled = trt_quant.compile_language_model(
        quantized, max_length=length, target=target, cache_built_engines=False
    )
    return quantized, compiled, sum(os.times()[:4]) - before


def table(recipe: str, length: int) -> None:
    # The first compilation pays for imports.
    _compiled(_model({"model_type": "llama", "hidden_size": 128, "intermediate_size": 128}), recipe, length)
    print("| Model | MB moved | Moved / needed | At 8 rows | Launches | Compile, CPU s | Llama, CPU s |")
    for name, sizes in HYBRIDS.items():
        quantized, compiled, seconds = _compiled(model := _model(sizes), recipe, length)
        specs = specs_of(artifact_of(compiled).main)
        keys, values, states = (
            sum(torch.Size(one.max_shape[1:]).numel() * one.dtype.itemsize for one in specs[kind])
            for kind in UPDATED
        )
        layers = (one for one in quantized.model.layers.modules() if isinstance(one, PackedWeight))
        weights = sum(one.nbytes for one in (*layers, *quantized.model.layers.parameters()))
        weights += model.lm_head.weight.numel()  # In 8 bits.
        cost, for_a_row = compiled.report.cost, keys + values + 2 * states
        # All but the weights grows with the rows.
        ratios = ((weights + n * (cost.bytes_moved - weights)) / (weights + n * for_a_row) for n in (1, 8))
        cells = [name, f"{cost.bytes_moved / 1e6:.1f}", *(f"{one:.2f}" for one in ratios), cost.launches]
        cells += [f"{one:.0f}" for one in (seconds, _compiled(_llama_like(model), recipe, length)[2])]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
