"""`autoquant`: checks its arguments, and puts the chosen weights into a copy of the model."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from trt_quant.common.context import isolated
from trt_quant.common.files import FilePath, check_writable
from trt_quant.common.progress import Progress
from trt_quant.data.batches import each_batch
from trt_quant.errors import TrtQuantError
from trt_quant.quantization import rtn, state
from trt_quant.quantization.choice_file import read_choice, write_choice
from trt_quant.quantization.search import Budget, Trials, search
from trt_quant.quantization.state import Plan
from trt_quant.quantization.weights import find_weights
from trt_quant.targets.toolchain import TargetSpec
from trt_quant.upstream.toolchain import choose_toolchain


def autoquant(
    model: nn.Module,
    batches: Iterable[Any] | None = None,
    min_sqnr_db: float | None = None,
    target: TargetSpec = None,
    *,
    metric: Callable[[nn.Module], float] | None = None,
    min_score: float | None = None,
    save_choice: FilePath | None = None,
    choice: FilePath | None = None,
) -> nn.Module:
    """Return a copy of a float model, with each weight in the smallest format that the budget allows.

    It optimises bytes, not measured latency. Activations stay in float.

    Args:
        batches: Real inputs, each a tuple of arguments or a dict of them.
        min_sqnr_db: How close every output must stay to the float model's. The default is 30, or no limit
            if there is a `metric`.
        target: As for `compile`. Only formats that all targets have are used.
        metric: Gets a trial model and returns a score, where higher is better.
        min_score: The lowest score to accept.
        save_choice: A JSON file to write each weight's format to.
        choice: Such a file, to apply in place of a search.

    Raises:
        TrtQuantError: With the best figure reached, if no weight can be quantized within the budget.
    """
    with isolated():
        weights = find_weights(model)
        if save_choice is not None:
            check_writable(save_choice)
        if choice is not None:
            if any(argument is not None for argument in (batches, min_sqnr_db, metric, min_score)):
                raise TrtQuantError(
                    "a saved `choice` is applied as it is, so batches and a budget would have no effect",
                    remedy="Leave them out, or pass `save_choice` to search and write the file.",
                )
            toolchain = None if target is None else choose_toolchain(target, builds=False)[0]
            chosen, is_searched = read_choice(choice, weights, toolchain)
            pack: Any = rtn.pack_searched if is_searched else rtn.pack
        else:
            budget = Budget.read(min_sqnr_db, metric, min_score)
            trials = Trials(
                model, weights, list(each_batch(batches)), choose_toolchain(target, builds=False)[0]
            )
            chosen, is_searched, pack = search(trials, budget, Progress()), True, trials.packed
        if save_choice is not None:
            write_choice(save_choice, weights, chosen, is_searched)
        plan = Plan({w: pack(w, name) for w, name in chosen.items() if name != rtn.FLOAT})
        return state.finish(model, weights, plan, "auto")
