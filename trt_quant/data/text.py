"""Tokenizes texts into batches of the sizes that a model or an engine takes."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trt_quant.checkpoints.sources import is_causal_model
from trt_quant.data.example_inputs import longest_sequence
from trt_quant.data.records import Pair
from trt_quant.signature.shapes import Range

_TOKENS_IN_A_BATCH = 512
# A tokenizer takes hundreds of bytes for each character, also of what it truncates.
_MOST_CHARACTERS = 2**16
_PIECE = re.compile(rf".{{1,{_MOST_CHARACTERS}}}(?=\s|\Z)|.{{1,{_MOST_CHARACTERS}}}", re.DOTALL)


@dataclass(frozen=True)
class BatchLimits:
    """The sizes that a batch may have. `names` are the inputs that an engine takes, if it is for one."""

    rows: Range = Range(1, 8, 8)  # noqa: RUF009
    length: Range = Range(1, 512, 512)  # noqa: RUF009
    names: tuple[str, ...] | None = None


def text_batches(
    model: Any, tokenizer: Any, texts: Iterable[str], limits: BatchLimits
) -> Iterator[dict[str, Tensor]]:
    """Pack a causal model's texts into windows of equal length. Any other model gets padded rows."""
    longest = min(limits.length.max, longest_sequence(model) or limits.length.max)
    accepted = inspect.signature(model.forward).parameters
    if is_causal_model(model):
        rows = min(max(_TOKENS_IN_A_BATCH // longest, limits.rows.min), limits.rows.max)
        windows = (one for one in _windows(tokenizer, texts, longest) if len(one) >= limits.length.min)
        for _, equal in itertools.groupby(windows, len):
            for ids in map(torch.tensor, _in_groups(equal, rows)):
                yield {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return
    can_pad = tokenizer.pad_token is not None and "attention_mask" in (limits.names or accepted)
    most = max(_MOST_CHARACTERS, 32 * longest)
    is_left = getattr(tokenizer, "truncation_side", None) == "left"

    def cut(text: str) -> str:
        return text[-most:] if is_left else text[:most]

    samples = ((cut(text), cut(text.second)) if isinstance(text, Pair) else cut(text) for text in texts)
    for group in _in_groups(samples, limits.rows.max if can_pad else 1):
        encoded = tokenizer(group, truncation=True, max_length=longest, return_attention_mask=True)
        if can_pad:
            length = max(limits.length.min, *map(len, encoded["input_ids"]))
            encoded = tokenizer.pad(encoded, padding="max_length", max_length=length)
        batch = {name: torch.tensor(values) for name, values in encoded.items() if name in accepted}
        if "token_type_ids" in (limits.names or ()):
            batch.setdefault("token_type_ids", torch.zeros_like(batch["input_ids"]))
        yield batch


def _windows(tokenizer: Any, texts: Iterable[str], length: int) -> Iterator[list[int]]:
    """Join the texts with line breaks, and split their tokens into windows."""
    begins = tokenizer.bos_token_id is not None and tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    start = [tokenizer.bos_token_id] if begins and length > 1 else []
    step, pending = length - len(start), []
    lines = ("\n" * bool(index) + text for index, text in enumerate(texts))
    # A long line is cut before a space, where tokenizers split too.
    for piece in (match[0] for line in lines for match in _PIECE.finditer(line)):
        pending += tokenizer(piece, add_special_tokens=False).input_ids
        whole = len(pending) - len(pending) % step
        yield from (start + pending[offset : offset + step] for offset in range(0, whole, step))
        pending = pending[whole:]
    if pending:
        yield start + pending


def _in_groups(items: Iterable[Any], count: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while group := list(itertools.islice(iterator, count)):
        yield group
