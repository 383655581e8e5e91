"""Takes one recipe through quantizing, building, checking and timing."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import traceback
import warnings
from collections import Counter
from collections.abc import Callable

import torch

import trt_quant
from trt_quant.common import installed
from trt_quant.common.quiet import quiet
from trt_quant.common.text import first_line
from trt_quant.errors import MissingFormatError
from trt_quant.runtime.timing import time_on_gpu
from trt_quant.selftest.recipes import RECIPES, TrialRecipe
from trt_quant.selftest.worker import FAILED, PASSED, SKIPPED, Outcome


def try_recipe(name: str, on_step: Callable[[Outcome], None] = lambda outcome: None) -> Outcome:
    """Return the recipe's outcome, whatever fails.

    `on_step` is called at each step, in case the process dies.
    """
    recipe, outcome = RECIPES[name], Outcome(name)
    if installed.version_of(recipe.library) is None:
        return Outcome(name, SKIPPED, reason=f"{recipe.library} is not installed")

    def begin(step: str) -> None:
        outcome.step = step
        on_step(outcome)

    try:
        with warnings.catch_warnings(action="ignore"), quiet() as messages, torch.no_grad():
            _run_steps(recipe, outcome, begin)
        outcome.details["warnings"] = messages
    except Exception as error:
        is_refusal = outcome.step == "quantize" and recipe.library != "torch"
        outcome.status = SKIPPED if is_refusal or isinstance(error, MissingFormatError) else FAILED
        outcome.reason = f"{recipe.library} refuses it here: " * is_refusal + first_line(error)
        outcome.details["traceback"] = traceback.format_exc()
    return outcome


def _run_steps(recipe: TrialRecipe, outcome: Outcome, begin: Callable[[str], None]) -> None:
    begin("quantize")
    torch.manual_seed(0)
    device, case = "cuda" if torch.cuda.is_available() else "cpu", recipe.make_case()
    example = case.example.to(device, recipe.dtype)
    with contextlib.redirect_stdout(io.StringIO()):
        model = recipe.quantize(
            case._replace(model=case.model.eval().to(device, recipe.dtype), example=example)
        )

    begin("build")
    compiled = trt_quant.compile(
        model, [example], dynamic_shapes=case.dynamic_shapes, cache_built_engines=False
    )
    outcome.details |= {"modes": dict(Counter(layer.mode for layer in compiled.report.layers))}
    outcome.details["report"] = compiled.report.to_dict()

    begin("check")
    verification = trt_quant.verify(model, compiled, [example], on_gpu=device == "cuda")
    outcome.details["verification"] = verification.to_dict()
    if not verification.passed:
        names = ", ".join(f"{check.name} ({check.kind})" for check in verification.failures[:3])
        outcome.reason = f"the values differ at {names}"
        return

    if device == "cuda":
        begin("time")
        outcome.details["timing"] = dataclasses.asdict(time_on_gpu(lambda: compiled(example), len(example)))
    outcome.status = PASSED
