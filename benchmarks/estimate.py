"""Holds `report.cost.estimated_ms` against latencies that others measured with TensorRT."""

from __future__ import annotations

import statistics
import warnings
from typing import Any, NamedTuple

import torch
import transformers

import trt_quant


class Published(NamedTuple):
    """The milliseconds of each (rows, tokens); of a vision model, (rows, side)."""

    model: str
    gpu: str
    recipe: str
    latencies: dict[tuple[int, int], float]


_DEMO_SHAPES = (1, 128), (8, 128), (32, 128), (32, 384)
# Means from demo/BERT/README.md of github.com/NVIDIA/TensorRT.
_DEMO = {
    ("BERT base", "L40S"): {"fp16": (0.48, 1.32, 3.97, 14.20), "w8a8": (0.33, 0.67, 1.83, 6.48)},
    ("BERT large", "L40S"): {"fp16": (1.29, 3.88, 13.04, 49.52), "w8a8": (0.88, 1.93, 5.70, 20.33)},
    ("BERT base", "L4"): {"fp16": (1.00, 3.63, 13.72, 50.14), "w8a8": (0.60, 1.90, 6.13, 22.63)},
    ("BERT base", "A100 40GB"): {"fp16": (0.64, 1.36, 4.06, 13.39), "w8a8": (0.55, 0.96, 2.30, 7.81)},
}
PUBLISHED = [
    *(
        Published(model, gpu, recipe, dict(zip(_DEMO_SHAPES, latencies, strict=True)))
        for (model, gpu), recipes in _DEMO.items()
        for recipe, latencies in recipes.items()
    ),
    # Medians from docs/benchmarks.md of github.com/ELS-RD/transformer-deploy. RoBERTa has BERT's blocks.
    Published("MiniLM", "RTX 3090", "fp16", {(1, 16): 0.45, (16, 384): 5.20}),
    Published("RoBERTa base", "RTX 3090", "fp16", {(16, 384): 28.01}),
    Published("RoBERTa large", "RTX 3090", "fp16", {(16, 384): 76.87}),
    # The TensorRT plugin's, from docs/vit_guide.md of github.com/NVIDIA/FasterTransformer.
    Published("ViT base", "A100 40GB", "fp16", {(1, 384): 2.33, (8, 384): 11.59, (32, 384): 44.65}),
]
_SIZES = {"base": (12, 768, 12), "large": (24, 1024, 16), "MiniLM": (6, 384, 12)}  # Blocks, width, heads.


def estimate(name: str, gpu: str, recipe: str, shapes: list[tuple[int, int]]) -> list[float]:
    """Build the model with one block and with two, with random weights, and extrapolate to its depth."""
    depth, width, heads = _SIZES[name.split()[-1]]
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": heads}
    times = []
    for blocks in (1, 2):
        torch.manual_seed(0)
        model: Any
        if name.startswith("ViT"):
            config = transformers.ViTConfig(num_hidden_layers=blocks, image_size=shapes[0][1], **sizes)
            model = transformers.ViTModel(config)
            inputs = [torch.randn(rows, 3, side, side).half() for rows, side in shapes]
        else:
            model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=blocks, **sizes))
            inputs = [torch.randint(1000, shape) for shape in shapes]
        model = model.half().eval()
        if recipe != "fp16":
            model = trt_quant.quantize(model, recipe, inputs[:1], target=gpu)
        times.append([trt_quant.compile(model, [x], target=gpu).report.cost.estimated_ms for x in inputs])
    return [one + (depth - 1) * (two - one) for one, two in zip(*times, strict=True)]


def main() -> None:
    print("| Model | GPU | Recipe | Shapes | Published ms | Estimate / published |\n" + "|---" * 6 + "|")
    errors: dict[str, list[float]] = {}
    for model, gpu, recipe, latencies in PUBLISHED:
        with warnings.catch_warnings(action="ignore"):
            estimates = estimate(model, gpu, recipe, list(latencies))
        ratios = [ms / published for ms, published in zip(estimates, latencies.values(), strict=True)]
        errors.setdefault(recipe, []).extend(abs(ratio - 1) for ratio in ratios)
        shapes = [f"{rows}x{size}" for rows, size in latencies]
        cells = (shapes, [f"{ms:g}" for ms in latencies.values()], [f"{ratio:.2f}" for ratio in ratios])
        print(f"| {model} | {gpu} | {recipe} | {' | '.join(map(', '.join, cells))} |", flush=True)
    for recipe, found in errors.items():
        print(f"{recipe}: the median error is {statistics.median(found):.0%}, the largest {max(found):.0%}")


if __name__ == "__main__":
    main()
