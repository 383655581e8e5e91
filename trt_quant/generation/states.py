"""The recurrent and convolution states of a hybrid model's layers, as transformers asks for them.

A state has no slots to mask, so a step must get no padding. Zeros are the state before the first token.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import LinearAttentionLayer

from trt_quant.compiler.export.recurrences import DELTA_RULES, IN_A_STEP, SELECTIVE_SCAN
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


def states_of(model: nn.Module, layer: Any) -> Iterator[State]:
    """Describe those of a layer of transformers' cache, which the model has filled."""
    for kind in _KINDS:
        for number, one in getattr(layer, kind, {}).items():
            if one is not None:
                # The builder makes one kernel of a recurrence only if its sums run along the last axis.
                is_transposed = kind == "conv_states" or (one.dim() == 4 and kernels_of(model, DELTA_RULES))
                yield State(kind, number, tuple(one.shape[1:]), one.dtype, bool(is_transposed))


def load_layer(own: Any, states: Mapping[State, Tensor]) -> None:
    """Put a step's states into a layer of transformers' cache."""
    for state, stored in states.items():
        # A copy, since the model writes into it when it decodes.
        getattr(own, state.kind)[state.number] = state.restored(stored).clone()
        getattr(own, f"is_{state.kind}_initialized")[state.number] = True
        own.has_previous_state[state.number] = True
        if state.kind == "conv_states":
            own.conv_kernel_size[state.number] = state.shape[-1]


class StateLayer(LinearAttentionLayer):
    def __init__(self, states: Mapping[State, Tensor], starts: Tensor) -> None:
        LinearAttentionLayer.__init__(self, 1 + max(state.number for state in states))
        load_layer(self, states)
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


def continuing(model: nn.Module, cache: Any, **step: Any) -> AbstractContextManager[None]:
    """Let the model's recurrences go on from the cache's states: ours in an export, and else its own.

    `step` has the arguments that only ours take.
    """
    read, unscanned = cache.get_recurrent_state, list[Tensor]()

    def note(*args: Any, **kwargs: Any) -> Any:
        unscanned[:] = [] if (state := read(*args, **kwargs)) is None else [state]
        return state

    def from_the_state(*args: Any, **kwargs: Any) -> Any:
        if unscanned and unscanned[0].dim() == 4:  # Each head has a scan of its own.
            unscanned[:] = unscanned[0].unbind(1)
        return scan(*args, **kwargs, initial_state=unscanned.pop(0) if unscanned else None)

    cache.get_recurrent_state = note
    forms: dict[str, Callable[..., Any]] = {SELECTIVE_SCAN: _scan_token_by_token}
    if torch.compiler.is_exporting():
        forms = {name: functools.partial(one, **step) for name, one in IN_A_STEP.items()}
    # transformers gives this scan no state, so that it starts every chunk from zeros.
    scan = forms[SELECTIVE_SCAN]
    return kernels_from(model, forms | {SELECTIVE_SCAN: from_the_state})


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
