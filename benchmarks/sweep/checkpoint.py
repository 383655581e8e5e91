"""Quantizes one case, saves it and reads it back, and says how that went. No engine is built."""

import contextlib
import json
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import trt_quant
from benchmarks.sweep.models import build
from benchmarks.sweep.trial import Outcome, Result, describe

# The least SQNR from the float model. Rounding costs less than this, and a changed meaning more.
_RECIPES = {"int8": 18, "w8a8": 17, "int4": 4}
# TensorRT-RTX 1.6 has no INT8 convolution.
_RECIPES_FOR_IMAGES = {"int8": 18, "w8a8-fp8": 10, "int4": 4}
# A checkpoint may hold its scales in 16 bits.
_READ_BACK_DB = 30


class _Failure(Exception):
    """Its arguments are an outcome and the detail."""


def run_checkpoint(case, target):
    """Return the worst outcome among the recipes."""
    recipes = _RECIPES_FOR_IMAGES if case.startswith("timm/") else _RECIPES
    with warnings.catch_warnings(action="ignore"):
        try:
            model, inputs = build(case)
            # Some heads start as zeros, which would leave nothing to compare.
            for layer in model.modules():
                if isinstance(layer, torch.nn.Linear) and not layer.weight.any():
                    torch.nn.init.normal_(layer.weight, std=0.02)
            if not all(one.isfinite().all() for one in _outputs(model, inputs)):
                raise OverflowError("the model's own result is not finite")
        except Exception as error:
            return Result(case, Outcome.NO_MODEL, describe(error), check="checkpoint")
        found = [_try(model, inputs, recipe, least, target) for recipe, least in recipes.items()]
    worst = max((outcome for outcome, _ in found), key=list(Outcome).index)
    details = (
        f"{recipe}: {outcome}, {detail}" for recipe, (outcome, detail) in zip(recipes, found, strict=True)
    )
    return Result(case, worst, "; ".join(details), check="checkpoint")


def _try(model, inputs, recipe, least, target):
    try:
        quantized = trt_quant.quantize(model, recipe, None if recipe == "int8" else [inputs], target=target)
        own = _outputs(quantized, inputs)
        decibels = _compare(_outputs(model, inputs), own, least, Outcome.CHANGES_THE_MODEL)
        # Where inputs are rounded, a last bit flips some, and that adds noise like the recipe's own.
        least = min(_READ_BACK_DB, decibels) if "a8" in recipe else _READ_BACK_DB
        has_checkpoint = hasattr(model, "save_pretrained")
        outcome = _read_back(quantized, inputs, own, least) if has_checkpoint else Outcome.QUANTIZES
        return outcome, f"{decibels:.0f} dB"
    except _Failure as failure:
        return failure.args
    except trt_quant.TrtQuantError as error:
        return Outcome.REFUSED, str(error)[:300]
    except Exception:
        return Outcome.CRASHED, traceback.format_exc()[-600:]


def _read_back(quantized, inputs, own, least_for_transformers):
    with tempfile.TemporaryDirectory() as folder:
        with warnings.catch_warnings(record=True, action="always") as caught:
            quantized.save_pretrained(folder)
        with _failing_as(Outcome.WE_MISREAD):
            _compare(
                own, _outputs(trt_quant.from_pretrained(folder), inputs), _READ_BACK_DB, Outcome.WE_MISREAD
            )
        settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
        if settings["quant_method"] != "compressed-tensors":
            has_warned = any(one.category is trt_quant.TrtQuantWarning for one in caught)
            return Outcome.ONLY_WE_READ if has_warned else Outcome.SILENTLY_OURS
        with _failing_as(Outcome.THEY_MISREAD):
            theirs = type(quantized).from_pretrained(folder).eval()
            _compare(own, _outputs(theirs, inputs), least_for_transformers, Outcome.THEY_MISREAD)
    return Outcome.BOTH_READ


@contextlib.contextmanager
def _failing_as(outcome):
    try:
        yield
    except _Failure:
        raise
    except Exception as error:
        raise _Failure(outcome, describe(error)) from error


def _outputs(model, inputs):
    """Return the float outputs, with every hidden state if the model gives them."""
    more = {"output_hidden_states": True} if hasattr(model, "save_pretrained") else {}
    with torch.no_grad():
        leaves = pytree.tree_leaves(model(**inputs, **more))
    return [one.double() for one in leaves if isinstance(one, torch.Tensor) and one.is_floating_point()]


def _compare(expected, actual, least, outcome):
    """Return the SQNR of the worst output, or fail if it is too low."""
    noise = [
        (a - b).square().sum() / a.square().sum() for a, b in zip(expected, actual, strict=True) if a.any()
    ]
    decibels = float(-10 * torch.stack(noise).max().log10())
    if not decibels >= least:
        raise _Failure(outcome, f"{decibels:.0f} dB")
    return decibels
