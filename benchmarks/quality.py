"""How much quality each way of quantizing keeps, on text unlike the calibration text.

python -m benchmarks.quality [CASE...] [--tokens 4096]
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib.util
import threading
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import psutil
import torch
import transformers
import typer
from torch import Tensor, nn

import trt_quant
from benchmarks import texts
from trt_quant.cli.output import progress_on_stderr, reporting_errors
from trt_quant.common.quiet import quiet
from trt_quant.formats import PackedWeight
from trt_quant.quantization.legacy import quantize_uniformly

SMOLLM2, MINILM = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
_WINDOW, _JUDGED_TOKENS, _BLOCK = 512, 1024, 64

Batches = list[dict[str, Tensor]]


def _ours(recipe: str, *, calibrated: bool = True) -> Callable[[Any, Batches], nn.Module]:
    return lambda model, batches: trt_quant.quantize(
        model, recipe, batches if calibrated else None, target="sm89"
    )


def _modelopt(preset: str) -> Callable[[Any, Batches], nn.Module]:
    def quantize(model: Any, batches: Batches) -> nn.Module:
        import modelopt.torch.quantization as mtq

        config = copy.deepcopy(getattr(mtq, preset))
        for entry in config["quant_cfg"]:
            if "block_sizes" in (entry.get("cfg") or ()):
                entry["cfg"]["block_sizes"][-1] = _BLOCK
        return _with_int8_table(
            mtq.quantize(copy.deepcopy(model), config, lambda m: [m(**b) for b in batches])
        )

    return quantize


def _llm_compressor(model: Any, batches: Batches, damping: float = 0.01) -> nn.Module:
    if importlib.util.find_spec("llmcompressor") is None:
        raise trt_quant.TrtQuantError("this case needs llmcompressor", remedy="See docs/benchmarks.md.")
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": _BLOCK}
    recipe = GPTQModifier(
        config_groups={"all": {"targets": ["Linear"], "weights": weights}},
        ignore=["lm_head"],
        dampening_frac=damping,
    )
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    return _with_int8_table(oneshot(model=copy.deepcopy(model), recipe=recipe, dataset=loader))


def _with_int8_table(model: Any) -> nn.Module:
    """Round a peer's table, which it leaves float, as ours is rounded. Then the bytes are equal."""
    table = model.get_input_embeddings().weight
    rounded = trt_quant.quantize(nn.Embedding.from_pretrained(table), "int8").weight
    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        if module is not None:
            module.weight.data.copy_(rounded)
    return model


CASES = {
    "int4": (SMOLLM2, _ours("int4")),
    "int4-no-data": (SMOLLM2, _ours("int4", calibrated=False)),
    "int4-nearest": (SMOLLM2, lambda model, _: quantize_uniformly(model, "int4")),
    "int4-modelopt-awq": (SMOLLM2, _modelopt("INT4_AWQ_CFG")),
    "int4-llm-compressor-gptq": (SMOLLM2, _llm_compressor),
    "int4-llm-compressor-gptq-damped": (SMOLLM2, functools.partial(_llm_compressor, damping=0.1)),
    "w8a8": (SMOLLM2, _ours("w8a8")),
    "w8a8-modelopt-smoothquant": (SMOLLM2, _modelopt("INT8_SMOOTHQUANT_CFG")),
    "minilm-w8a8": (MINILM, _ours("w8a8")),
    "minilm-w8a8-modelopt-smoothquant": (MINILM, _modelopt("INT8_SMOOTHQUANT_CFG")),
}


def _megabytes(model: nn.Module) -> float:
    """Return the size of our packed weights, with the rest in 16 bits. The peers hold theirs as floats."""
    packed = sum(module.nbytes for module in model.modules() if isinstance(module, PackedWeight))
    return packed and (packed + 2 * sum(parameter.numel() for parameter in model.parameters())) / 1e6


@contextlib.contextmanager
def _peak_growth() -> Iterator[list[int]]:
    """Yield a list that fills with how far the process has grown, ten times a second."""
    process, growth, done = psutil.Process(), [0], threading.Event()
    before = process.memory_info().rss

    def watch() -> None:
        while not done.wait(0.1):
            growth.append(process.memory_info().rss - before)

    threading.Thread(target=watch).start()
    try:
        yield growth
    finally:
        done.set()


def measure(case: str, tokens: int) -> tuple[Any, float, float, float]:
    """Return the case's quality, its MB of weights, its seconds of CPU time and its MB of working memory."""
    name, quantize = CASES[case]
    model, tokenizer = (
        trt_quant.from_pretrained(name, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    if name == SMOLLM2:
        calibration, data = (
            [
                {"input_ids": ids[None]}
                for ids in tokenizer(text, return_tensors="pt").input_ids[0, :count].split(_WINDOW)
            ]
            for text, count in (("\n".join(texts.manual()), tokens), (texts.PROSE, _JUDGED_TOKENS))
        )
    else:
        paragraphs, data = texts.manual()[: tokens // 64], texts.sentences()
        groups = (paragraphs[start : start + 8] for start in range(0, len(paragraphs), 8))
        calibration = [
            dict(tokenizer(group, padding=True, truncation=True, return_tensors="pt")) for group in groups
        ]
    started = time.process_time()
    with torch.no_grad(), _peak_growth() as growth:
        quantized = quantize(model, calibration)
    seconds = time.process_time() - started
    return trt_quant.evaluate(quantized, model, data), _megabytes(quantized), seconds, max(growth) / 1e6


@reporting_errors
def main(
    cases: Annotated[list[str] | None, typer.Argument(help=f"Among {', '.join(CASES)}.")] = None,
    tokens: Annotated[int, typer.Option(min=_WINDOW, help="To calibrate on.")] = 4096,
) -> None:
    if unknown := [case for case in cases or () if case not in CASES]:
        raise trt_quant.TrtQuantError(
            f"{unknown[0]!r} is unknown", remedy=f"Choose among {', '.join(CASES)}."
        )
    has_peer = importlib.util.find_spec("llmcompressor") is not None
    for case in cases or [case for case in CASES if has_peer or "llm-compressor" not in case]:
        with progress_on_stderr(), quiet():
            quality, megabytes, seconds, memory = measure(case, tokens)
        figures = [f"{name} {own}" + (other and f" (float {other})") for name, own, other in quality.rows()]
        size = f"{megabytes:.1f} MB, " if megabytes else ""
        work = f"{size}{seconds:.0f} CPU s, {memory:.0f} MB to work"
        print(case, work, "; ".join(figures), quality.describe_data(), sep=" | ", flush=True)


if __name__ == "__main__":
    typer.run(main)
