"""The recurrent and convolution states of a hybrid model's layers, as transformers asks for them.

A state has no slots to mask, so a step must get no padding. Zeros are the state before the first token.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.cache_utils import DummyLayer, LinearAttentionLayer

from trt_quant.compiler.export.recurrences import DELTA_RULES, IN_A_STEP, SELECTIVE_SCAN
from trt_quant.generation.fixed_layers import FixedLayer
from trt_quant.ir.custom_ops import UPDATE_CACHE
from trt_quant.upstream.transformers_patches import kernels_from, kernels_of

_KINDS = ("conv_states", "recurrent_states")


class State(NamedTuple):
    """One of a layer's ``conv_states`` or ``recurrent_states``. `shape` is a row's, in transformers."""

    kind: str
    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_transposed: bool

    def stored(self, state: Tensor) -> Tensor:
        """Return it as the engine keeps it. TensorRT updates in place only a tensor with four axes."""
        state = state.mT if self.is_transposed else state
        return state.unflatten(0, (-1, *[1] * (4 - state.dim()))).to(self.dtype)

    def restored(self, stored: Tensor) -> Tensor:
        state = stored.flatten(0, 3 - len(self.shape))
        return state.mT if self.is_transposed else state


class Layer(NamedTuple):
    """What a layer of transformers' cache holds. Some hold nothing."""

    has_keys: bool
    states: tuple[State, ...] = ()


def has_states(model: Any) -> bool:
    return any(isinstance(layer, LinearAttentionLayer) for layer in DynamicCache(config=model.config).layers)


def layers_of(model: nn.Module, cache: Cache) -> list[Layer]:
    """Describe a cache of transformers that the model has filled."""
    # The builder makes one kernel of a recurrence only if its sums run along the last axis.
    sums_along_rows = bool(kernels_of(model, DELTA_RULES))

    def states(layer: Any) -> Iterator[State]:
        for kind in _KINDS:
            for number, one in getattr(layer, kind, {}).items():
                if one is not None:
                    is_transposed = kind == "conv_states" or (sums_along_rows and one.dim() == 4)
                    yield State(kind, number, tuple(one.shape[1:]), one.dtype, is_transposed)

    return [Layer(getattr(one, "keys", None) is not None, tuple(states(one))) for one in cache.layers]


def stored_states(cache: Cache, layers: Sequence[Layer]) -> list[Tensor]:
    """Return the states of a cache of transformers, as a step returns them."""
    pairs = zip(cache.layers, layers, strict=True)
    return [one.stored(getattr(own, one.kind)[one.number]) for own, layer in pairs for one in layer.states]


def load_states(cache: Cache, layers: Sequence[Layer], states: Sequence[Tensor]) -> None:
    """Put a step's states into a cache of transformers."""
    for own, given in zip(cache.layers, _by_layer(layers, states), strict=True):
        _load(own, given)


def _by_layer(layers: Sequence[Layer], states: Sequence[Tensor]) -> list[dict[State, Tensor]]:
    remaining = iter(states)
    return [{state: next(remaining) for state in layer.states} for layer in layers]


def _load(own: Any, states: Mapping[State, Tensor]) -> None:
    for state, stored in states.items():
        # A copy, since the model writes into it when it decodes.
        getattr(own, state.kind)[state.number] = state.restored(stored).clone()
        getattr(own, f"is_{state.kind}_initialized")[state.number] = own.has_previous_state[state.number] = (
            True
        )
        if state.kind == "conv_states":
            own.conv_kernel_size[state.number] = state.shape[-1]


class StateLayer(LinearAttentionLayer):
    def __init__(self, states: Mapping[State, Tensor], starts: Tensor) -> None:
        LinearAttentionLayer.__init__(self, 1 + max(state.number for state in states))
        _load(self, states)
        self._given, self._starts, self._written = states, starts, dict[State, Tensor]()

    def update_conv_state(self, conv_states: Tensor, state_idx: int = 0, **_: Any) -> Tensor:
        before: Any = self.conv_states[state_idx]
        whole = torch.cat([before, conv_states], -1)
        self._write("conv_states", state_idx, whole[..., -before.shape[-1] :])
        return whole

    def update_recurrent_state(self, recurrent_states: Tensor, state_idx: int = 0, **_: Any) -> Tensor:
        self._write("recurrent_states", state_idx, recurrent_states)
        return recurrent_states

    def results(self) -> list[Tensor]:
        # In eager mode, a model decodes one token by writing into the state itself.
        for state in (state for state in self._given if state not in self._written):
            self._write(state.kind, state.number, getattr(self, state.kind)[state.number])
        return [self._written[state] for state in self._given]

    def _write(self, kind: str, number: int, new: Tensor) -> None:
        state = next(one for one in self._given if (one.kind, one.number) == (kind, number))
        getattr(self, kind)[number] = new
        self._written[state] = UPDATE_CACHE(self._given[state], state.stored(new), self._starts)


class HybridLayer(StateLayer, FixedLayer):
    """A layer with both attention and states."""

    def __init__(self, states: Mapping[State, Tensor], starts: Tensor, *attention: Any) -> None:
        StateLayer.__init__(self, states, starts)
        FixedLayer.__init__(self, *attention)

    lazy_initialization = FixedLayer.lazy_initialization


class StepCache(Cache):
    """A step's tensors as a cache of transformers. `layers` says which layer has which."""

    def __init__(
        self,
        layers: Sequence[Layer],
        keys: Sequence[Tensor],
        values: Sequence[Tensor],
        states: Sequence[Tensor],
        lengths: Tensor,
        max_length: int,
    ) -> None:
        pairs, made = zip(keys, values, strict=True), list[Any]()
        starts = torch.zeros_like(lengths) if states else lengths
        for layer, own in zip(layers, _by_layer(layers, states), strict=True):
            attention = (*next(pairs), lengths, max_length) if layer.has_keys else ()
            if attention:
                made.append(HybridLayer(own, starts, *attention) if own else FixedLayer(*attention))
            else:
                made.append(StateLayer(own, starts) if own else DummyLayer())
        super().__init__(layers=made)

    def states(self) -> list[Tensor]:
        return [one for layer in self.layers if isinstance(layer, StateLayer) for one in layer.results()]


def continuing(model: nn.Module, cache: Any, two_forms: bool = False) -> AbstractContextManager[None]:
    """Let the model's recurrences go on from the cache's states: ours in an export, and else its own."""
    read, last_read = cache.get_recurrent_state, list[Tensor | None]()

    def note(*args: Any, **kwargs: Any) -> Any:
        last_read[:] = [read(*args, **kwargs)]
        return last_read[0]

    cache.get_recurrent_state = note
    forms: dict[str, Callable[..., Any]] = {SELECTIVE_SCAN: _scan_token_by_token}
    if torch.compiler.is_exporting():
        forms = {name: functools.partial(one, two_forms=two_forms) for name, one in IN_A_STEP.items()}
    # transformers gives this scan no state, so that it starts every chunk from zeros.
    scan = forms[SELECTIVE_SCAN]
    forms[SELECTIVE_SCAN] = lambda *args, **kwargs: scan(*args, **kwargs, initial_state=last_read[0])
    return kernels_from(model, forms)


def _scan_token_by_token(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor,
    z: Tensor,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    initial_state: Tensor | None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Mamba's scan, by transformers' own function for one token."""
    from transformers.models.mamba.modeling_mamba import mamba_selective_state_update

    # Not the CUDA kernel, where that is installed.
    update = inspect.unwrap(mamba_selective_state_update)
    zeros = dt.new_zeros(len(dt), *A.shape, dtype=torch.float32)
    state = zeros if initial_state is None else initial_state.clone()
    results = [
        update(state, x, step, A, b, c, D, dt_bias=delta_bias, dt_softplus=delta_softplus, z=gate)
        for x, step, b, c, gate in zip(*(one.unbind(2) for one in (hidden_states, dt, B, C, z)), strict=True)
    ]
    return torch.stack(results, 2), state
