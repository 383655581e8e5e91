"""`compile_submodule`, which compiles a part of a pipeline in place, for its recorded inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from trt_quant.api import quantizing
from trt_quant.api.compiled import CompiledModule
from trt_quant.api.compiling import compile
from trt_quant.common.faults import reporting_faults
from trt_quant.compiler.export.examples import as_arguments
from trt_quant.errors import TrtQuantError
from trt_quant.signature.recording import inputs_of, record_calls


def compile_submodule(
    owner: Any,
    name: str,
    run: Callable[[], Any],
    quantize: str | None = None,
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    simulate: bool = False,
    **settings: Any,
) -> CompiledModule:
    """Record the calls of a pipeline's part, compile it for them, and put the result in its place.

    Args:
        owner: A pipeline or a model. If compiling fails, it is left as it was.
        name: The part's path in it, such as "transformer" or "vae.decoder".
        run: A function that runs the owner. It is called once. The engine takes every size between the
            smallest and the largest that it sees.
        quantize: A recipe of `trt_quant.quantize`, which calibrates on all the recorded calls.
        kwarg_inputs: `Input` specs that replace the recorded arguments of these names, for wider ranges.
        simulate: Let the owner's calls evaluate the network on the CPU, instead of running the plan.
        settings: `target` and the other arguments of `compile`.
    """
    parent, attribute, module = _find(owner, name)
    _, wider = as_arguments(None, kwarg_inputs)
    calls = record_calls(module, run, name)
    inputs = inputs_of(calls, name) | wider
    if quantize is not None:
        with reporting_faults("quantize"):
            module = quantizing.quantize(module, quantize, calls, target=settings.get("target"))
    compiled = compile(module, kwarg_inputs=inputs, **settings)
    compiled.simulates = simulate
    setattr(parent, attribute, compiled)
    return compiled


def _find(owner: Any, name: str) -> tuple[Any, str, nn.Module]:
    parent, found = None, owner
    for attribute in str(name).split("."):
        parent, found = found, getattr(found, attribute, None)
    if isinstance(found, CompiledModule):
        raise TrtQuantError("it is compiled already", where=name, remedy="Put the original back first.")
    if not isinstance(found, nn.Module):
        members = getattr(parent, "_modules", None) or getattr(parent, "__dict__", {})
        parts = ", ".join(key for key, value in members.items() if isinstance(value, nn.Module))
        raise TrtQuantError(
            f"the {type(owner).__name__} has no such module",
            where=str(name),
            remedy=f"Choose among {parts}." if parts else "Pass a pipeline or a model, and a part's path.",
        )
    # On a module, assigning to a property would add a child that nothing calls.
    declared = getattr(type(parent), attribute, None)
    if isinstance(declared, property) and (declared.fset is None or isinstance(parent, nn.Module)):
        paths = parent.named_modules() if isinstance(parent, nn.Module) else vars(parent).items()
        real = next((path for path, module in paths if path and module is found), None)
        prefix = str(name).removesuffix(attribute)
        raise TrtQuantError(
            "it is a property, so nothing can be put in its place",
            where=str(name),
            remedy=f"Name it {prefix}{real}." if real else "Name the attribute that holds it.",
        )
    return parent, attribute, found
