"""Rotary embeddings that change with the text's length, as tables from which each row takes its own.

A model's own module looks at the longest row of the step that it is given. That would be wrong for the other
rows, and for the first chunks of a long prompt.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers import DynamicCache

from trt_quant.common.gpu import CPU, device_of
from trt_quant.errors import ExportError, TrtQuantError


class _Rotary(NamedTuple):
    """A module's embedding for one type of layer, which is constant for texts of up to `limit` tokens."""

    module: Any
    layer_type: str | None
    is_dynamic: bool
    limit: int


def _rotaries(model: nn.Module) -> Iterator[_Rotary]:
    modules: Any = model.modules()
    for module in modules:
        kinds = getattr(module, "rope_type", None)
        for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            if kind == "dynamic":
                yield _Rotary(module, layer_type, True, module.config.max_position_embeddings)
            elif kind == "longrope":
                every = module.config.rope_parameters
                limit = every.get(layer_type, every)["original_max_position_embeddings"]
                yield _Rotary(module, layer_type, False, limit)


def switch_of(model: nn.Module, max_length: int) -> int | None:
    """Return the length beyond which ``longrope`` takes its long factors, if that is below `max_length`."""
    passed = [one for one in _rotaries(model) if one.limit < max_length]
    limits = {one.limit for one in passed}
    if len(limits) > 1 or any(one.is_dynamic for one in passed):
        raise TrtQuantError(
            f"its rotary embedding changes more than once beyond {min(limits)} tokens",
            where=type(model).__name__,
            remedy=f"Ask for a max_length (--length) of at most {min(limits)}.",
        )
    return min(limits, default=None)


def refills_at(model: Any, switch: int) -> bool:
    """Whether transformers drops the model's cache when a text passes the switch, as it does Phi-3's."""
    cache, keys = DynamicCache(), torch.zeros(1, 1, switch, 1)
    cache.update(keys, keys, 0)
    ids = torch.zeros(1, switch + 1, dtype=torch.int64)
    inputs = model.prepare_inputs_for_generation(ids, past_key_values=cache, next_sequence_length=1)
    return inputs.get("past_key_values") is None


class RotaryTables:
    """What the modules give for each position: in a short text, and then in one beyond the switch."""

    def __init__(self, model: Any, max_length: int) -> None:
        self._switch, self._tables = switch_of(model, max_length), dict[Any, dict[str | None, Any]]()
        lengths = [self._switch, max_length] if self._switch else [max_length]
        for module, layer_type, *_ in _rotaries(model):
            # A call changes the module's buffers.
            own, like = (
                copy.deepcopy(module),
                torch.zeros((), dtype=model.dtype, device=device_of(module) or CPU),
            )
            named = {} if layer_type is None else {"layer_type": layer_type}
            # The first call undoes what a longer text may have left in a dynamic one.
            _, *parts = [
                own(like, torch.arange(length, device=like.device)[None], **named) for length in (1, *lengths)
            ]
            table = pytree.tree_map(lambda *each: torch.cat(each, 1)[0], *parts)
            self._tables.setdefault(module, {})[layer_type] = table

    @contextlib.contextmanager
    def in_use(self, is_long: Tensor | None) -> Iterator[None]:
        """Let the modules read their tables. `is_long` marks the rows whose prompts pass the switch."""
        with contextlib.ExitStack() as stack:
            for module, tables in self._tables.items():
                read = functools.partial(self._read, module.forward, tables, is_long)
                stack.enter_context(mock.patch.object(module, "forward", read))
            yield

    def _read(
        self,
        original: Any,
        tables: Any,
        is_long: Tensor | None,
        x: Tensor,
        position_ids: Tensor,
        layer_type: str | None = None,
    ) -> Any:
        if layer_type not in tables:
            return original(x, position_ids, layer_type)
        if position_ids.dim() != 2:
            raise ExportError(
                "its rotary embedding changes with the length, and has positions on several axes"
            )
        if self._switch and is_long is not None:
            position_ids = position_ids + (is_long[:, None] | (position_ids >= self._switch)) * self._switch
        return pytree.tree_map(lambda table: nn.functional.embedding(position_ids, table), tables[layer_type])
