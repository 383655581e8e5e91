"""`quantize`, the way from a float model to a quantized one."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from trt_quant.checkpoints.sources import is_causal_model
from trt_quant.checkpoints.writing import save_checkpoint
from trt_quant.common.context import isolated
from trt_quant.data.batches import Batch, each_batch, without_labels
from trt_quant.data.calibration import Fit, batches_for, stand_in_batches
from trt_quant.data.running import float_type_of
from trt_quant.detection.borrowing import borrowed, unwrap
from trt_quant.errors import TrtQuantWarning
from trt_quant.quantization.autoquant import autoquant as smallest_within
from trt_quant.quantization.calibration import random_tokens
from trt_quant.quantization.pipeline import quantize_model
from trt_quant.quantization.recipe import AUTO, Recipe, check_tokenizer
from trt_quant.quantization.weights import find_weights
from trt_quant.signature.recording import record_calls
from trt_quant.signature.shapes import Shapes
from trt_quant.targets.toolchain import TargetSpec

_MOST_BATCHES = 512
# GPTQ needs several rows for each of a layer's inputs, and gains little from more.
_MOST_TOKENS, _TOKENS_FOR_EACH_INPUT = 8192, 4
# A search runs the batches about a dozen times, and keeps the float model's outputs.
_MOST_TOKENS_FOR_A_SEARCH = 4096


def quantize(
    model: nn.Module,
    recipe: str,
    data: Any = None,
    *,
    target: TargetSpec = None,
    metric: Callable[[nn.Module], float] | None = None,
    min_score: float | None = None,
    min_sqnr_db: float | None = None,
    tokenizer: Any = None,
) -> nn.Module:
    """Return a quantized copy of a float model, which runs in PyTorch and compiles.

    The copy has the model's class. That of a Hugging Face model saves itself with ``save_pretrained``.

    Args:
        recipe: "int8", "fp8", "int4" or "nvfp4" for the weights only; "w8a8" (INT8), "w8a8-fp8" or
            "w4a4-nvfp4" for the activations too; or "auto" for the fastest mixture within the budget.
        data: Inputs like the real ones: a list or `DataLoader` of batches, each a tuple of arguments or a
            dict of them; texts; or the `Path` of a file or folder, as for ``--calibration``. Or a function
            that runs the pipeline around the model: each call that the model gets, such as each timestep's,
            is a batch. Weights are rounded better with data, and activations need it.
        target: As for `compile`. Only forms that have a kernel there are chosen.
        metric: Gets a trial model and returns a score, where higher is better. The layers that cost most
            of it then stay wider than the recipe says.
        min_score: The lowest score to accept.
        min_sqnr_db: For "auto": how close every output must stay to the float model's. The default is 30,
            or no limit if there is a `metric`.
        tokenizer: For texts. The default is the one beside the model's weights.

    Raises:
        TrtQuantError: With the module or batch, the cause and the remedy. The model is never changed.
    """
    check_tokenizer(tokenizer)
    if callable(data) and not isinstance(data, Iterable) and isinstance(model, nn.Module):
        data = record_calls(model, data, type(model).__name__)
    request = Recipe.parse(
        "" if recipe is None else recipe, data, min_sqnr_db, metric=metric, min_score=min_score
    )
    decoding = isinstance(model, nn.Module) and is_causal_model(unwrap(model))
    return quantize_by(model, request and dataclasses.replace(request, decoding=decoding), target, tokenizer)


def quantize_by(
    model: Any, recipe: Recipe | None, target: TargetSpec, tokenizer: Any = None, shapes: Shapes | None = None
) -> Any:
    """Quantize the model as the recipe says, if there is one. `shapes` are for random inputs."""
    if recipe is None:
        return model
    with isolated():
        widest = max(weight.inputs for weight in find_weights(model))
        tokens = max(_MOST_TOKENS, _TOKENS_FOR_EACH_INPUT * widest)
        tokens = _MOST_TOKENS_FOR_A_SEARCH if recipe.has_budget else tokens
        with borrowed(model) as ready:
            if recipe.data is not None:
                batches = _first_batches(ready, batches_for(ready, recipe.data, tokenizer, Fit()), tokens)
            elif recipe.format == AUTO:
                batches = _first_batches(
                    ready, stand_in_batches(ready, tokenizer, shapes or Shapes()), tokens
                )
            else:
                batches = []
            # Beside a language model's data, they keep four bits from fitting that one kind of text.
            wants_more = (
                recipe.format in ("int4", "nvfp4")
                and not recipe.as_torchao
                and (not batches or is_causal_model(ready))
            )
            extra = random_tokens(ready) if wants_more else []
    return _with_saving(quantize_model(model, recipe, target, batches, extra))


@functools.wraps(smallest_within, assigned=("__doc__", "__annotations__"))
def autoquant(*args: Any, **kwargs: Any) -> nn.Module:
    return _with_saving(smallest_within(*args, **kwargs))


def _with_saving(quantized: nn.Module) -> nn.Module:
    if hasattr(quantized, "save_pretrained"):
        # The class's own method would write our buffers under names that nothing reads.
        vars(quantized)["save_pretrained"] = functools.partial(save_checkpoint, quantized)
    return quantized


def _first_batches(model: nn.Module, batches: Iterable[Any], most_tokens: int) -> list[Batch]:
    """Read as many batches as calibration has use for, with their floats in a type that the model takes."""
    read: list[Batch] = []
    tokens = 0
    for batch in each_batch(batches, "data"):
        if len(read) == _MOST_BATCHES or tokens >= most_tokens:
            used = f"{tokens} tokens" if tokens >= most_tokens else f"{len(read)} batches"
            warnings.warn(f"only the first {used} of the data are used.", TrtQuantWarning, stacklevel=2)
            break
        read.append(without_labels(batch, model).for_type(float_type_of(model)))
        ids = batch.kwargs.get("input_ids")
        tokens += ids.numel() if isinstance(ids, Tensor) else 0
    return read
