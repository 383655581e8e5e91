"""Runs the user's model, quantized or float, and keeps its value at each probe."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakTensorKeyDictionary

from trt_quant.common.gpu import device_of
from trt_quant.detection import detect, sources_of
from trt_quant.detection.borrowing import borrowed
from trt_quant.detection.source import Source
from trt_quant.errors import TrtQuantError
from trt_quant.ir.graph import clean_path, module_path
from trt_quant.ir.operators import kind_of
from trt_quant.signature.probe import LINEAR_INPUT, MODULE_INPUT, Probe
from trt_quant.upstream.torch_patches import pretending_to_export
from trt_quant.verification.reference import (
    Roundings,
    as_in_the_kernel,
    attend_with_rounded_softmax,
    full_precision,
    stable_topk,
)

_RANKED_KINDS = ("matmul", "convolution", "attention", "embedding")
_INPUT_KINDS = (MODULE_INPUT, LINEAR_INPUT, "quantizer")

_REMEDY = "Pass the model as it was before it was quantized."


class EagerRun(NamedTuple):
    """A run of the model: its output, its values at the probes, and how often each module ran each kind."""

    output: Any
    values: dict[Probe, Tensor]
    counts: Counter[tuple[str, str]]


def record(
    model: nn.Module | ExportedProgram,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    wanted: Collection[Probe],
    imposed: Mapping[Probe, Tensor] | None = None,
    roundings: Roundings | None = None,
) -> EagerRun:
    """Run the model and copy its `wanted` values to the CPU.

    Layers in `imposed` return the given result, and `roundings` are applied.
    """
    module = model.module(check_guards=False) if isinstance(model, ExportedProgram) else model
    with borrowed(module) as module, contextlib.ExitStack() as contexts, torch.no_grad():
        sources = sources_of(model)
        recorder = _Recorder(sources, wanted, imposed or {}, roundings or Roundings())
        contexts.enter_context(torch.compiler.set_stance("force_eager"))
        contexts.enter_context(full_precision())
        for source in sources:
            contexts.enter_context(source.verifying())
        device = device_of(module)
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda t: t.to(device or t.device, copy=True), (tuple(args), dict(kwargs))
        )
        for path, part in module.named_modules():
            part.register_forward_pre_hook(functools.partial(recorder.enter, clean_path(path)), prepend=True)
            part.register_forward_hook(recorder.leave, always_call=True)
        with recorder:
            if isinstance(module, fx.GraphModule):
                output = _PathTracker(module, recorder).run(*_bound(module, args, kwargs))
            else:
                output = module(*args, **kwargs)
    return EagerRun(output, recorder.values, recorder.counts)


def record_export_branches(
    model: nn.Module | ExportedProgram,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    wanted: Collection[Probe],
    eager: EagerRun,
    roundings: Roundings,
) -> dict[Probe, Tensor] | None:
    """Return the probes' values for a model that runs other layers while it is exported; None for any other.

    Only the modules that differ take their values from the export's branch. The rest keep their eager values,
    and feed those to the branch, so the engine is still compared with the eager model.
    """
    with pretending_to_export():
        try:
            counts = record(model, args, kwargs, ()).counts
        except Exception:  # That branch may run only on fake tensors.
            return None
        if counts == eager.counts:
            return None
        differing = {place for place in (*counts, *eager.counts) if counts[place] != eager.counts[place]}
        # Such a module also hands its children other inputs, as experts do to their quantizers.
        parents = {path for path, _ in differing}
        kept = {
            p: value
            for p, value in eager.values.items()
            if p[:2] not in differing
            and not (p.kind == MODULE_INPUT and p.module.rpartition(".")[0] in parents)
        }
        return record(model, args, kwargs, set(wanted), kept, roundings).values | kept


def after_batch_norm(layer: Probe) -> Probe:
    """Return the probe for a batch norm that reads this layer's result. Only the model has such probes."""
    return layer._replace(kind=f"{layer.kind}, normalised")


class _Recorder(TorchFunctionMode):
    def __init__(
        self,
        sources: Sequence[Source],
        wanted: Collection[Probe],
        imposed: Mapping[Probe, Tensor],
        roundings: Roundings,
    ) -> None:
        super().__init__()
        self.values: dict[Probe, Tensor] = {}
        self.paths = [""]
        self._sources = sources
        self._wanted = wanted
        self._imposed = imposed
        self._roundings = roundings
        self._scores: Tensor | None = None
        self.counts: Counter[tuple[str, str]] = Counter()
        self._places = WeakTensorKeyDictionary()

    def enter(self, path: str, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self.paths.append(path)
        first = self.keep(MODULE_INPUT, args[0] if args else None)
        return (first, *args[1:]) if args else args

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self.paths.pop()

    def keep(self, kind: str, value: Any) -> Any:
        """Note the current module's next value of this kind, and return the value to go on with."""
        probe = self._next_probe(kind)
        self.counts[probe[:2]] += 1
        if probe in self._imposed and kind not in _INPUT_KINDS:
            value = self._imposed[probe].to(value.device, copy=True)
        elif probe in self._roundings.types and getattr(value, "dtype", None) == torch.float32:
            rounded = value.to(self._roundings.types[probe]).float()
            # An overflow is the engine's fault, and must show.
            value = torch.where(rounded.isinf(), value, rounded)
        if kind in ("matmul", "convolution") and isinstance(value, Tensor):
            self._places[value] = probe
        self._store(probe, value)
        return value

    def _next_probe(self, kind: str) -> Probe:
        return Probe(self.paths[-1], kind, self.counts[self.paths[-1], kind])

    def _store(self, probe: Probe, value: Any) -> None:
        if probe in self._wanted and isinstance(value, Tensor):
            # A copy, because the model may go on to change it in place.
            self.values[probe] = value.detach().to("cpu", copy=True)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, kind_of(function)
        if function is torch.nn.functional.multi_head_attention_forward:
            with self:
                return redispatch_function(function, types, args, kwargs)
        if getattr(function, "__name__", "").partition(".")[0] == "topk" and "out" not in kwargs:
            return stable_topk(*args, **kwargs)
        element = self._roundings.softmaxes.get(self._next_probe(kind or ""))
        if kind == "quantizer":
            args = (self.keep(kind, args[0]), *args[1:])
        elif function is torch.nn.functional.linear and args:
            args = (self.keep(LINEAR_INPUT, args[0]), *args[1:])
        elif function is torch.nn.functional.linear:
            kwargs = {**kwargs, "input": self.keep(LINEAR_INPUT, kwargs["input"])}
        elif element and kind == "attention":
            return self.keep(kind, attend_with_rounded_softmax(element, *args, **kwargs))
        elif "softmax" in getattr(function, "__name__", "") and args:
            self._scores = args[0]
        elif self._next_probe(kind or "") in self._roundings.written_out and self._scores is not None:
            leaves, structure = pytree.tree_flatten(args)
            first = next(index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor))
            leaves[first] = as_in_the_kernel(leaves[first], self._scores, element)
            args = structure.unflatten(leaves)
        results = (source.run_for_verification(function, args, kwargs) for source in self._sources)
        result = next((result for result in results if result is not NotImplemented), NotImplemented)
        if result is NotImplemented:
            result = function(*args, **kwargs)
        if kind not in (None, "quantizer"):
            result = self.keep(kind, result)
        elif "batch_norm" in getattr(function, "__name__", "") and args and args[0] in self._places:
            self._store(
                after_batch_norm(self._places[args[0]]), result[0] if type(result) is tuple else result
            )
        return result


class _PathTracker(fx.Interpreter):
    """Runs an exported graph, and tells the recorder which module each node came from."""

    def __init__(self, module: fx.GraphModule, recorder: _Recorder) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._recorder = recorder

    def run_node(self, node: fx.Node) -> Any:
        with contextlib.ExitStack() as leaving:
            self._recorder.paths.append(module_path(node))
            leaving.callback(self._recorder.paths.pop)
            return super().run_node(node)


def _bound(module: fx.GraphModule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    names = list(inspect.signature(module.forward).parameters)
    return [*args, *(kwargs[name] for name in names[len(args) :] if name in kwargs)]


def float_values(
    float_model: nn.Module | ExportedProgram,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    quantized: Mapping[Probe, Tensor],
) -> dict[Probe, Tensor]:
    """Return the float model's result for each layer in `quantized`, the quantized model's values.

    The network restarts from these values at every layer, so a layer is not blamed for the error that reaches
    it.
    """
    if sources := detect(float_model):
        raise TrtQuantError(
            f"it is quantized ({', '.join(sources)})",
            where="float_model",
            remedy=f"{_REMEDY} Most libraries work in place, so keep a copy.deepcopy().",
        )
    places = [place for place in quantized if place.kind in _RANKED_KINDS]
    dtype = next((tensor.dtype for tensor in float_model.parameters() if tensor.is_floating_point()), None)
    args, kwargs = pytree.tree_map_only(
        Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (tuple(args), dict(kwargs))
    )
    try:
        recorded = record(float_model, args, kwargs, {*places, *map(after_batch_norm, places)}).values
    except Exception as error:
        cause = f"it fails on the inputs ({type(error).__name__}: {error})"
        raise TrtQuantError(cause, where="float_model", remedy=_REMEDY) from error
    values = {}
    for place in (place for place in places if place in recorded):
        # A quantizer may have folded the batch norm into the layer.
        is_folded = after_batch_norm(place) in recorded and after_batch_norm(place) not in quantized
        values[place] = recorded[after_batch_norm(place) if is_folded else place]
        if values[place].shape != quantized[place].shape:
            cause = f"its {place.module or 'own layer'} gives a result of another shape"
            raise TrtQuantError(cause, where="float_model", remedy=_REMEDY)
    if places and not values:
        raise TrtQuantError(
            "none of its layers has the name of a compiled one", where="float_model", remedy=_REMEDY
        )
    return values
