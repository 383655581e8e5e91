"""What sentence-transformers computes after the model: pooling, dense layers and normalization."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils import ModelOutput


@dataclasses.dataclass
class SentenceOutput(ModelOutput):
    """The model's own output, followed by one vector for each text."""

    last_hidden_state: Tensor | None = None
    pooler_output: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    sentence_embedding: Tensor | None = None


def _weighted_sum(tokens: Tensor, weights: Tensor, power: float = 1) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9) ** power


def _at_largest(tokens: Tensor, scores: Tensor) -> Tensor:
    return tokens.gather(1, scores.argmax(1, keepdim=True).expand(-1, 1, tokens.shape[2])).squeeze(1)


# Each takes the tokens [batch, length, width], and the mask and the positions from 1 [batch, length, 1].
POOLINGS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, mask, positions: _at_largest(tokens, mask / positions.clamp(min=1)),
    "max": lambda tokens, mask, _: tokens.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": lambda tokens, mask, _: _weighted_sum(tokens, mask),
    "mean_sqrt_len_tokens": lambda tokens, mask, _: _weighted_sum(tokens, mask, 0.5),
    "weightedmean": lambda tokens, mask, positions: _weighted_sum(tokens, mask * positions),
    "lasttoken": lambda tokens, mask, positions: _at_largest(tokens * mask, mask * positions),
}


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        # The squares of FP16 values overflow early.
        return F.normalize(vectors.float(), dim=-1).to(vectors.dtype)


class Truncate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, vectors: Tensor) -> Tensor:
        return vectors[..., : self.width]


class Dense(nn.Module):
    """A linear layer and its activation. Its tensors have their own file, so are not in the state."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: nn.Module) -> None:
        super().__init__()
        self.register_buffer("weight", weight, persistent=False)
        self.register_buffer("bias", bias, persistent=False)
        self.activation = activation

    def forward(self, vectors: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(vectors.dtype)
        return self.activation(F.linear(vectors, self.weight.to(vectors.dtype), bias))


class SentenceHead(nn.Module):
    """Pools the tokens in each of the `modes`, joins the results, and passes them through `steps`.

    It leaves out the first `skipped` tokens of each text, which are its prompt's.
    """

    skipped = 0

    def __init__(self, modes: Sequence[str], steps: Sequence[nn.Module]) -> None:
        super().__init__()
        self.modes, self.steps = tuple(modes), nn.Sequential(*steps)

    @property
    def normalizes(self) -> bool:
        last = [step for step in self.steps if not isinstance(step, Truncate)][-1:]
        return any(isinstance(step, Normalize) for step in last)

    def forward(self, tokens: Tensor, attention_mask: Tensor | None) -> Tensor:
        mask = torch.ones_like(tokens[..., 0]) if attention_mask is None else attention_mask
        mask = mask.float().unsqueeze(-1)
        positions = mask.cumsum(1)
        if self.skipped:
            mask = mask * (positions > self.skipped)
        pooled = [POOLINGS[mode](tokens.float(), mask, positions) for mode in self.modes]
        return self.steps(torch.cat(pooled, -1).to(tokens.dtype))

    def attach_to(self, model: nn.Module) -> None:
        """Add ``sentence_embedding`` to the model's output. The model keeps its class and its paths."""
        model.add_module("sentence_head", self)
        model.register_forward_hook(_add_embedding, with_kwargs=True)


def _add_embedding(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    embedding = model.sentence_head(output[0], args[1] if len(args) > 1 else kwargs.get("attention_mask"))
    if isinstance(output, tuple):
        return (*output, embedding)
    own = {field.name: output.get(field.name) for field in dataclasses.fields(SentenceOutput)}
    return SentenceOutput(**own | {"sentence_embedding": embedding})
