"""Finds the stages of a vision tower, by watching the model's own code prepare a prompt.

A module is a stage if it runs on fake tensors, which shows that no value decides its shapes or branches.
Otherwise its own code stays on the host, and its children are tried. So no heavy layer is ever computed here.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from trt_quant.errors import ExportError
from trt_quant.generation.images.decoder_call import check_text_is_untouched, read_prompt, replacing_forward
from trt_quant.generation.images.stages import BOUNDARIES, PREVIOUS, Call, Stage, attending_by_mask
from trt_quant.upstream.torch_patches import pretending_to_export
from trt_quant.upstream.transformers_patches import collected_outputs


class NoStage(Exception):
    """These modules can't be stages after all."""


class Run(NamedTuple):
    """One call of a stage. Its `outputs` are all the leaves of the result, with made-up values."""

    stage: Stage
    inputs: dict[str, Tensor]
    outputs: list[Any]


class Trace(NamedTuple):
    """`tokens` is the result of `read_prompt`, and `on_host` are the paths of the modules that ran there."""

    runs: list[Run]
    tokens: dict[str, Any]
    on_host: set[str]
    read_weights: set[str]


@dataclass
class _Seen:
    path: str
    names: list[str]
    leaves: list[Any]
    structure: pytree.TreeSpec
    # As it was returned. The model's code may add to it.
    outputs: list[Any]
    result: pytree.TreeSpec

    @property
    def tensor(self) -> Tensor | None:
        return self.outputs[0] if self.result.is_leaf() else None


def trace(model: Any, inputs: Mapping[str, Any], excluded: set[str]) -> Trace:
    """Run a model that is prepared as for export. It adds to `excluded`, the modules that are no stages."""
    with _standing_in(model, excluded) as tracer:
        tokens = read_prompt(model, inputs)
    with _standing_in(model, excluded):
        check_text_is_untouched(model, inputs, tokens)
    read = tracer.read.keys() - map(id, model.get_decoder().parameters())
    weights = {path for path, one in model.state_dict(keep_vars=True).items() if id(one) in read}
    return Trace(tracer.runs(), tokens, tracer.on_host, weights)


@contextlib.contextmanager
def _standing_in(model: Any, excluded: set[str]) -> Iterator[_Tracer]:
    tracer = _Tracer(model, excluded)
    with contextlib.ExitStack() as stack:
        for path, module in _outside_the_decoder(model):
            if isinstance(module, nn.Linear):
                # However it is quantized, it is a stage or within one. Its quantizers' hooks belong to it.
                call = functools.partial(tracer.call, path, module, functools.partial(_like_linear, module))
                stack.enter_context(mock.patch.object(module, "_call_impl", call))
            else:
                call = functools.partial(tracer.call, path, module, module.forward)
                stack.enter_context(replacing_forward(module, call))
        with tracer:
            yield tracer


def _like_linear(layer: nn.Linear, input: Tensor) -> Tensor:
    return input.new_zeros(*input.shape[:-1], layer.out_features)


def _outside_the_decoder(model: Any) -> list[tuple[str, nn.Module]]:
    decoder = model.get_decoder()
    inside = {*decoder.modules(), model.get_input_embeddings()}
    return [
        pair for pair in model.named_modules() if pair[1] not in inside and decoder not in pair[1].modules()
    ]


def multiplies(module: nn.Module) -> bool:
    """Whether it multiplies by weights of its own. A norm or a table alone is not worth an engine."""
    has_matrix = any(own.dim() == 2 for own in module.parameters(recurse=False))
    is_layer = isinstance(module, nn.Linear | nn.modules.conv._ConvNd)
    return is_layer or (has_matrix and not isinstance(module, nn.Embedding))


class _Tracer(TorchFunctionMode):
    """Stands in for the stages, and notes which tensors the host's code reads."""

    def __init__(self, model: Any, excluded: set[str]) -> None:
        super().__init__()
        self._model, self._excluded, self._is_inside = model, excluded, False
        self._heavy = {one for _, one in _outside_the_decoder(model) if any(map(multiplies, one.modules()))}
        self._seen: list[_Seen] = []
        self._generator = torch.Generator().manual_seed(0)
        # The values keep their ids from being used again.
        self.read: dict[int, Tensor] = {}
        self.on_host: set[str] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if not self._is_inside:
            # A weight's type or device is known without its values.
            asked = func.__self__ if getattr(func, "__name__", "") == "__get__" else func
            if asked not in (Tensor.dtype, Tensor.device, Tensor.is_floating_point):
                self.read |= {
                    id(one): one for one in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(one)
                }
        return func(*args, **(kwargs or {}))

    def call(
        self, path: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_inside:
            return forward(*args, **kwargs)
        if path not in self._excluded and module in self._heavy:
            self._is_inside = True
            try:
                result = self._as_stage(path, module, forward, args, kwargs)
            finally:
                self._is_inside = False
            if result is not None:
                return result
            if any(seen.path == path for seen in self._seen):
                raise NoStage(path)
            self._excluded.add(path)
        if isinstance(module, nn.Linear):
            raise ExportError(f"its {path} is not called as a linear layer")
        self.on_host.add(path)
        return forward(*args, **kwargs)

    def _as_stage(
        self, path: str, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Return a made-up result of the right shapes, or None if the module is no stage."""
        leaves, structure = pytree.tree_flatten((args, kwargs))
        if not all(isinstance(one, Tensor | bool | int | float | str | None) for one in leaves):
            return None
        if any(torch.is_tensor(one) and one.isnan().any() for one in leaves):
            raise ExportError(f"its {path} reads the text's embeddings too")
        mode = FakeTensorMode(allow_non_fake_inputs=True, static_shapes=True)
        collected = collected_outputs()
        fake_args, fake_kwargs = pytree.tree_map_only(Tensor, mode.from_tensor, (args, kwargs))
        try:
            with pretending_to_export(), mode, attending_by_mask(module, fake_kwargs) as fake_kwargs:
                fakes = forward(*fake_args, **fake_kwargs)
        except Exception:  # A model's code may raise anything.
            fakes = None
        if collected_outputs() != collected:  # Its caller wants values from within it.
            raise NoStage(path)
        if fakes is None or not pytree.tree_all(
            lambda one: one is None or torch.is_floating_point(one), fakes
        ):
            return None
        result = pytree.tree_map_only(
            Tensor,
            lambda one: torch.rand(one.shape, generator=self._generator).to(one.device, one.dtype),
            fakes,
        )
        named = [*zip(inspect.signature(forward).parameters, args, strict=False), *kwargs.items()]
        # A module may take all its arguments as *args.
        named += [("input", one) for one in args[len(named) - len(kwargs) :]]
        names = [name for name, value in named for _ in pytree.tree_leaves(value)]
        self._seen.append(_Seen(path, names, leaves, structure, *pytree.tree_flatten(result)))
        return result

    def runs(self) -> list[Run]:
        chains: list[list[_Seen]] = []
        for seen in self._seen:
            if chains and self._continues(chains[-1][-1], seen):
                chains[-1].append(seen)
            else:
                chains.append([seen])
        return [self._run_of(chain) for chain in chains]

    def _uses(self, tensor: Any) -> int:
        return sum(one is tensor for seen in self._seen for one in seen.leaves) + (id(tensor) in self.read)

    def _continues(self, before: _Seen, after: _Seen) -> bool:
        """Whether they are blocks of one list, and only the second reads the first one's result."""
        parent, other = (seen.path.rpartition(".")[0] for seen in (before, after))
        return (
            parent == other
            and before.path != after.path
            and isinstance(self._model.get_submodule(parent), nn.ModuleList)
            and before.tensor is not None
            and any(one is before.tensor for one in after.leaves)
            and self._uses(before.tensor) == 1
        )

    def _run_of(self, chain: Sequence[_Seen]) -> Run:
        inputs: dict[str, Tensor] = {}

        def describe(name: str, leaf: Any, previous: Any) -> dict[str, Any]:
            if not isinstance(leaf, Tensor):
                return {"fixed": leaf}
            if leaf is previous:
                return {"input": PREVIOUS}
            unused = name if name not in inputs else f"{name}_{len(inputs)}"
            name = next((known for known, one in inputs.items() if one is leaf), unused)
            inputs[name] = leaf
            return {"input": name}

        calls, previous = [], None
        for seen in chain:
            leaves = [describe(*pair, previous) for pair in zip(seen.names, seen.leaves, strict=True)]
            calls.append(Call(seen.path, seen.structure, leaves))
            previous = seen.tensor
        outputs, result = chain[-1].outputs, chain[-1].result
        kept = [one is not None and (len(outputs) == 1 or self._uses(one) > 0) for one in outputs]
        is_flat = len(chain) == 1 and isinstance(self._model.get_submodule(chain[0].path), nn.Linear)
        if totals := {int(one[-1]) for name, one in inputs.items() if name.startswith(BOUNDARIES)}:
            others = [one for name, one in inputs.items() if not name.startswith(BOUNDARIES)]
            if len(totals | {len(one) for one in (*others, *outputs)}) > 1:
                raise ExportError(
                    f"its {chain[0].path} packs its sequences along another axis than the first"
                )
        return Run(
            Stage(calls, result, kept, is_flat, _group_of([*inputs.values()], outputs)), inputs, outputs
        )


def _group_of(inputs: Sequence[Tensor], outputs: Sequence[Any]) -> int:
    if [getattr(one, "ndim", 0) for one in (*inputs, *outputs)] != [2, 2] or len(inputs) != 1:
        return 1
    group, rest = divmod(len(inputs[0]), len(outputs[0]))
    return 1 if rest else group
