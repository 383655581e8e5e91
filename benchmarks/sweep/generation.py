"""Compiles one causal case with a cache, and compares what it generates with transformers' own tokens."""

import traceback
import warnings

import torch

import trt_quant
from benchmarks.sweep.configs import VOCABULARY
from benchmarks.sweep.models import build_for_generating
from benchmarks.sweep.trial import Outcome, Result, describe

# One prompt exceeds the small configs' windows and chunks, and one is shorter than a convolution's kernel.
_PROMPT_LENGTHS = (2, 11)
_MAX_LENGTH = 32
_GREEDY = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
# As a share of the logits' spread. FP32's rounding stays far below it.
_MOST_ERROR = 1e-3


def run_generation(case, target):
    with warnings.catch_warnings(record=True, action="always") as caught:
        outcome, detail = _try(case, target)
    if outcome in (Outcome.GROWING_CACHE, Outcome.WRONG):
        ours = [str(one.message) for one in caught if one.category is trt_quant.TrtQuantWarning]
        detail = " ".join([detail, *ours]).strip()[:600]
    return Result(case, outcome, detail, check="generation")


def _try(case, target):
    try:
        model = build_for_generating(case)
    except Exception as error:
        return Outcome.NO_MODEL, describe(error)
    prompts = [torch.randint(3, VOCABULARY, (length,)).tolist() for length in _PROMPT_LENGTHS]
    try:
        expected = [_alone(model, prompt) for prompt in prompts]
    except Exception as error:
        return Outcome.THEY_CANT_GENERATE, describe(error)
    try:
        compiled = trt_quant.compile_language_model(
            model, max_batch=len(prompts), max_length=_MAX_LENGTH, target=target, cache_built_engines=False
        )
        description = compiled._artifact.language_model
        # Such a model's texts run alone. A padded batch of it differs in transformers too.
        batches = [[one] for one in prompts] if description.counts_padding else [prompts]
        results = [compiled.generate(batch, simulate=True, **_GREEDY) for batch in batches]
    except trt_quant.TrtQuantError as error:
        return Outcome.REFUSED, error.cause[:600]
    except Exception:
        return Outcome.CRASHED, traceback.format_exc()[-1500:]
    if difference := _difference(expected, results):
        return Outcome.WRONG, difference
    return Outcome.FIXED_CACHE if description.has_fixed_cache else Outcome.GROWING_CACHE, ""


def _alone(model, prompt):
    """Return transformers' result for a prompt with no padding."""
    ids = torch.tensor([prompt])
    result = model.generate(ids, attention_mask=torch.ones_like(ids), **_GREEDY)
    if not torch.stack(result.logits).isfinite().all():
        raise OverflowError("the model's own result is not finite")
    return result


def _difference(expected, results):
    """Describe the first step that differs. Logits count too: a random model often repeats one token."""
    rows = [(result, row) for result in results for row in range(len(result.sequences))]
    for own, (actual, row), length in zip(expected, rows, _PROMPT_LENGTHS, strict=True):
        for step in range(-len(own.logits), 0):
            wanted, found = own.logits[step][0], actual.logits[step][row]
            error = float((found - wanted).norm() / (wanted - wanted.mean()).norm())
            where = f"Step {len(own.logits) + step} after {length} tokens"
            if not error <= _MOST_ERROR:
                return f"{where} has logits that are off by {error:.1e}."
            if actual.sequences[row, step] != own.sequences[0, step]:
                return f"{where} gives another token."
    return None
