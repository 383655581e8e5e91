"""Records the calls that a module gets while the user's own code runs, and the ranges of their shapes."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_quant.errors import TrtQuantError
from trt_quant.signature.inputs import Input
from trt_quant.signature.metadata import ModelMetadata
from trt_quant.signature.shapes import Range

Call = dict[str, Any]
"""A call's arguments by name."""


def record_calls(module: nn.Module, run: Callable[[], Any], where: str) -> list[Call]:
    """Call `run`, and return a copy of the arguments of each call of the module, without the defaults."""
    if not callable(run) or isinstance(run, nn.Module) or _needs_arguments(run):
        raise TrtQuantError(
            f"`run` is a {type(run).__name__}", remedy='Pass a function: lambda: pipe("a cat").'
        )
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [one.name for one in inspect.signature(module.forward).parameters.values() if one.kind in kinds]
    metadata, calls = ModelMetadata.of(module), []
    ran: dict[str, None] = {}

    def record(_: nn.Module, args: tuple[Any, ...], kwargs: Call) -> None:
        if len(args) > len(names):
            raise TrtQuantError("its forward takes *args", where=where, remedy="Give the arguments names.")
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if metadata.of_hugging_face:
            given.pop("return_dict", None)
        given = {name: value for name, value in given.items() if not metadata.is_default(name, value)}
        with torch.inference_mode(False):
            calls.append(pytree.tree_map_only(Tensor, lambda value: value.detach().clone(), given))

    hooks = [module.register_forward_pre_hook(record, with_kwargs=True, prepend=True)]
    for name, child in module.named_children():
        hooks.append(child.register_forward_pre_hook(lambda *_, name=name: ran.update({name: None})))
    try:
        with torch.no_grad():
            run()
    finally:
        for hook in hooks:
            hook.remove()
    if not calls:
        parts = " or ".join(f"{where}.{name}" for name in ran)
        remedy = f"Name a part that it called: {parts}." if ran else "Pass a function that runs it."
        raise TrtQuantError("`run` never called it", where=where, remedy=remedy)
    return calls


def _needs_arguments(run: Callable[..., Any]) -> bool:
    try:
        inspect.signature(run).bind()
    except TypeError:
        return True
    return False


def flaw_as_data(calls: Sequence[Call]) -> tuple[str, str] | None:
    """Return why repeating the calls is no test of the whole model, and the remedy; None if it is one."""
    names = {name for call in calls for name, value in call.items() if not isinstance(value, Tensor | None)}
    if "encoder_outputs" in names:
        return "`run` runs its encoder apart, so its calls never reach that", "Pass texts, images or audio."
    if any(name.startswith(("past_", "cache_params")) for name in names):
        cause = "`run` calls it with a cache, so its calls can't be repeated"
        return cause, "Pass texts, or generate with use_cache=False."
    return None


def inputs_of(calls: Sequence[Call], where: str) -> Call:
    """Return arguments for `compile` that cover all calls. It tunes for the commonest shapes."""
    for name in {name: None for call in calls for name in call}:
        if len({_outline(call.get(name)) for call in calls}) > 1:
            raise TrtQuantError(
                f"its argument {name!r} differs between calls in more than a tensor's sizes and values",
                where=where,
                remedy="An engine has one structure, one type and one plain value for each argument. Make "
                "the calls alike, or pass a changing number as a tensor.",
            )
    shapes = [repr(pytree.tree_map_only(Tensor, Tensor.size, call)) for call in calls]
    usual = calls[shapes.index(Counter(shapes).most_common(1)[0][0])]
    return {name: pytree.tree_map(_covering, usual[name], *(call[name] for call in calls)) for name in usual}


def _outline(value: Any) -> str:
    leaves, structure = pytree.tree_flatten(value)
    return repr((structure, [(one.dtype, one.dim()) if isinstance(one, Tensor) else one for one in leaves]))


def _covering(usual: Any, *seen: Any) -> Any:
    if not isinstance(usual, Tensor) or all(tensor.shape == usual.shape for tensor in seen):
        return usual
    sizes = zip(usual.shape, *(tensor.shape for tensor in seen), strict=True)
    return Input.of_ranges([Range(min(axis), axis[0], max(axis)) for axis in sizes], usual.dtype)
