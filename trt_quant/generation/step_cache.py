"""Maps a step's flat lists of keys, values and states to the layers of transformers' cache, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.cache_utils import DummyLayer, DynamicIndexedLayer, LinearAttentionLayer

from trt_quant.generation.fixed_layers import FixedLayer, IndexedLayer, halves_of
from trt_quant.generation.states import State, StateLayer, load_layer, states_of


class Layer(NamedTuple):
    """What a layer of transformers' cache holds. Some hold nothing."""

    has_keys: bool
    states: tuple[State, ...] = ()
    has_indexer: bool = False


def keeps_more_than_keys(model: Any) -> bool:
    """Whether the model's config asks for a cache with states, or with an indexer's keys."""
    layers = DynamicCache(config=model.config).layers
    return any(isinstance(layer, LinearAttentionLayer | DynamicIndexedLayer) for layer in layers)


def layers_of(model: nn.Module, cache: Cache) -> list[Layer]:
    """Describe a cache of transformers that the model has filled."""
    return [
        Layer(_has(one, "keys"), tuple(states_of(model, one)), _has(one, "indexer_keys"))
        for one in cache.layers
    ]


def keys_and_values(cache: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Return those of the layers that have them, followed by the halves of each indexer's keys."""
    layers = [*cache.layers, *(one.indexer for one in cache.layers if isinstance(one, IndexedLayer))]
    pairs: list[Any] = [(one.keys, one.values) for one in layers if _has(one, "keys")]
    pairs += [halves_of(one.indexer_keys) for one in layers if _has(one, "indexer_keys")]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def _has(layer: Any, name: str) -> bool:
    return getattr(layer, name, None) is not None


def stored_states(cache: Cache, layers: Sequence[Layer]) -> list[Tensor]:
    """Return the states of a cache of transformers, as a step returns them."""
    pairs = zip(cache.layers, layers, strict=True)
    return [one.stored(getattr(own, one.kind)[one.number]) for own, layer in pairs for one in layer.states]


def load_states(cache: Cache, layers: Sequence[Layer], states: Sequence[Tensor]) -> None:
    """Put a step's states into a cache of transformers."""
    for own, given in zip(cache.layers, _by_layer(layers, states), strict=True):
        load_layer(own, given)


def _by_layer(layers: Sequence[Layer], states: Sequence[Tensor]) -> list[dict[State, Tensor]]:
    remaining = iter(states)
    return [{state: next(remaining) for state in layer.states} for layer in layers]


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
        every, made = list(zip(keys, values, strict=True)), list[Any]()
        pairs, indexers = iter(every), iter(every[sum(layer.has_keys for layer in layers) :])
        starts = torch.zeros_like(lengths) if states else lengths
        for layer, own in zip(layers, _by_layer(layers, states), strict=True):
            attention = (*next(pairs), lengths, max_length) if layer.has_keys else ()
            if layer.has_indexer:
                made.append(IndexedLayer(FixedLayer(*next(indexers), lengths, max_length), *attention))
            elif attention:
                made.append(HybridLayer(own, starts, *attention) if own else FixedLayer(*attention))
            else:
                made.append(StateLayer(own, starts) if own else DummyLayer())
        super().__init__(layers=made)
        self._lengths = lengths

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        state: Any = super().get_recurrent_state(layer_idx, state_idx)
        # Given a state, the model's own code would decode a prompt of one token, which ours prefills.
        is_empty = not (torch.compiler.is_exporting() or self._lengths.any() or state is None or state.any())
        return None if is_empty else state

    def states(self) -> list[Tensor]:
        return [one for layer in self.layers if isinstance(layer, StateLayer) for one in layer.results()]
