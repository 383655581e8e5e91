"""The KV cache of a batch of sequences: fixed-size and updated in place, or growing with each step."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from trt_quant.generation.images.chunks import chunk_edges
from trt_quant.runtime.program import Program

IMAGE_INPUTS = ("image_embeddings", "is_image", "position_offsets", "sees_ahead", "decoder_inputs")
"""The step's arguments that images add. Each is ``[batch, tokens, ...]``, and all zeros for plain text."""
UPDATED = ("cache_keys", "cache_values", "cache_states")
"""The arguments that a step with a fixed cache updates, in the order of its results."""
Chunks = Iterator[tuple[int, Tensor]]
"""For each step of a prefill, the number of tokens that it reaches, and the logits that were asked of it."""


class Past(NamedTuple):
    """A mask ``[batch, slots]``, and each layer's keys and values ``[batch, heads, slots, size]``.

    The first slot is always masked, like a padding token, so that no tensor of the engine is ever empty.
    """

    mask: Tensor
    keys: list[Tensor]
    values: list[Tensor]

    @classmethod
    def empty(cls, rows: int, keys: Sequence[Any], values: Sequence[Any], device: torch.device) -> Past:
        """Return a cache with no tokens. `keys` and `values` hold each layer's `TensorSpec` or `Input`."""

        def one_slot(spec: Any) -> Tensor:
            _, heads, _, size = spec.max_shape
            return torch.zeros(rows, heads, 1, size, dtype=spec.dtype, device=device)

        mask = torch.zeros(rows, 1, dtype=torch.int64, device=device)
        return cls(mask, [*map(one_slot, keys)], [*map(one_slot, values)])

    @property
    def length(self) -> int:
        return self.mask.shape[1] - 1

    def of_rows(self, rows: Tensor) -> Past:
        return Past(self.mask[rows], [key[rows] for key in self.keys], [value[rows] for value in self.values])

    def arguments(self, ids: Tensor, mask: Tensor, positions: Tensor, wanted: Tensor) -> dict[str, Any]:
        """Return the engine's arguments for the next step. `wanted` indexes the tokens that get logits."""
        return {
            "input_ids": ids,
            "attention_mask": mask,
            "position_ids": positions,
            "logit_indices": wanted,
            "past_mask": self.mask,
            "past_keys": self.keys,
            "past_values": self.values,
        }


def count_positions(mask: Tensor, skip_padding: bool) -> Tensor:
    counted = mask if skip_padding else torch.ones_like(mask)
    return (counted.cumsum(-1) - 1).clamp(min=0)


def specs_of(program: Program) -> dict[str, Any]:
    """Return the program's arguments, with a `TensorSpec` in place of each tensor."""
    return program.signature.specs_as_arguments()


def make_buffers(
    program: Program, rows: int, device: torch.device, without: Container[str]
) -> dict[str, Any]:
    """Return zeros for the arguments of a decoding step with a fixed cache."""

    def zeros(spec: Any) -> Tensor:
        # A dynamic size, besides the batch, counts tokens.
        sizes = [1 if symbol else size for symbol, size in zip(spec.symbols, spec.max_shape, strict=True)]
        return torch.zeros(rows, *sizes[1:], dtype=spec.dtype, device=device)

    specs = {name: spec for name, spec in specs_of(program).items() if name != "logit_indices"}
    return {name: pytree.tree_map(zeros, spec) for name, spec in specs.items() if name not in without}


class FixedCache:
    """Buffers that a step updates in place. While decoding, no shape or address changes.

    `context` has arguments of the step to use in place of new zeros, with a row for each of ours: a decoder's
    cross-attention, or buffers that are kept between calls.
    """

    def __init__(
        self,
        program: Program,
        rows: int,
        device: torch.device,
        simulate: bool,
        context: Mapping[str, Any] | None = None,
    ) -> None:
        self._program, self._device, self._simulate = program, device, simulate
        self.chunk = specs_of(program)["input_ids"].max_shape[1]
        given = pytree.tree_map(lambda tensor: tensor.to(device), dict(context or {}))
        self._buffers = make_buffers(program, rows, device, without=given) | given
        self._launch: Callable[[], Tensor] | None = None

    @property
    def states(self) -> list[Tensor]:
        """A hybrid's recurrent and convolution states."""
        return self._buffers.get("cache_states", [])

    @property
    def slotted(self) -> list[Tensor]:
        """The keys and values, ``[rows, heads, slots, size]``."""
        return [*self._buffers["cache_keys"], *self._buffers["cache_values"]]

    def rows(self, start: int, stop: int) -> FixedCache:
        """Return a view of some rows."""
        view = copy.copy(self)
        view._buffers, view._launch = pytree.tree_map(lambda tensor: tensor[start:stop], self._buffers), None
        return view

    def clear(self) -> None:
        """Reset the cache. The values are zeroed too, since even a masked NaN can corrupt attention."""
        for tensor in pytree.tree_leaves(self._buffers):
            tensor.zero_()

    def prefill(
        self,
        ids: Tensor,
        mask: Tensor,
        positions: Tensor | None = None,
        images: Mapping[str, Any] | None = None,
        every_logit: bool = False,
    ) -> Tensor:
        """Fill an empty cache with the unmasked tokens, in chunks, and return each row's last logits.

        With `every_logit` it returns those of all tokens, with zeros for the masked ones.
        """
        is_kept = mask.bool().cpu()
        # Padding must not reach a state.
        if self.states and len(is_kept.sum(1).unique()) > 1:
            return self._prefill_apart((ids, mask, positions, images), every_logit)
        lengths, order = is_kept.sum(1), is_kept.logical_not().byte().argsort(dim=1, stable=True)
        width = max(int(lengths.max()), 1)
        positions = count_positions(mask, skip_padding=True) if positions is None else positions
        rows = torch.arange(len(ids))[:, None]
        # Shorter rows also write their padding. It lands in the chunk after their ends, which no token sees.
        tokens = {"input_ids": ids, "position_ids": positions, **(images or {})}
        tokens = pytree.tree_map(lambda one: one.cpu()[rows, order[:, :width]].to(self._device), tokens)
        if (edges := chunk_edges(width, self.chunk, tokens.get("sees_ahead"))) is None:
            return self._prefill_apart((ids, mask, positions, images), every_logit)
        wanted = torch.arange(width) if every_logit else (lengths - 1).clamp(min=0).unique()
        found = torch.cat([logits for _, logits in self._chunks(tokens, lengths, edges, wanted)], 1)
        if not every_logit:
            return found[rows, torch.searchsorted(wanted, (lengths - 1).clamp(min=0))[:, None]]
        places = (is_kept.cumsum(1) - 1).clamp(min=0)
        return found[rows, places].masked_fill(~is_kept.to(found.device)[..., None], 0)

    def prefill_in_chunks(
        self, ids: Tensor, images: Mapping[str, Any] | None, every_logit: bool, start: int = 0
    ) -> Chunks:
        """Prefill one row, which has its first `start` tokens already, with one step for each item."""
        width = ids.shape[1]
        tokens = {"input_ids": ids, "position_ids": torch.arange(width)[None], **(images or {})}
        tokens = pytree.tree_map(lambda one: one.to(self._device), tokens)
        edges: Any = chunk_edges(width - start, self.chunk, tokens.get("sees_ahead"))
        wanted = torch.arange(0 if every_logit else width - 1, width)
        return self._chunks(tokens, torch.tensor([width]), [start + edge for edge in edges], wanted)

    def _chunks(self, tokens: Mapping[str, Any], lengths: Tensor, edges: list[int], wanted: Tensor) -> Chunks:
        """`tokens` are the step's arguments for the whole prompts. The `wanted` places get logits."""
        width = edges[-1]
        if self.states and "sees_ahead" not in tokens and edges[-2] == width - 1 > 1:
            # A step of one token decodes, for which some models have other arithmetic.
            edges[-2] -= 1
        for start, stop in itertools.pairwise(edges):
            here = wanted[(wanted >= start) & (wanted < stop)] - start
            chunk = self._widened(_part(tokens, slice(None), slice(start, stop)))
            self._buffers["cache_lengths"].copy_(lengths.clamp(max=start))
            logits = self._launcher(chunk, here if len(here) else here.new_zeros(1))()[:, : len(here)]
            if stop == width:
                self._start_decoding(tokens, lengths)
            yield stop, logits

    def _start_decoding(self, tokens: Mapping[str, Any], lengths: Tensor) -> None:
        self._buffers["cache_lengths"].copy_(lengths)
        self._buffers["position_ids"].copy_(lengths[:, None])
        if "position_offsets" in tokens:
            # On each axis, decoding counts on from the prompt's last token.
            rows, last = torch.arange(len(lengths))[:, None], (lengths - 1).clamp(min=0)[:, None]
            self._buffers["position_offsets"].copy_(tokens["position_offsets"][rows, last])

    def _prefill_apart(self, arguments: tuple[Any, ...], every_logit: bool) -> Tensor:
        """Prefill one row at a time. `arguments` are those of `prefill`, for all rows."""
        each = (_part((*arguments, every_logit), slice(row, row + 1)) for row in range(len(arguments[0])))
        return torch.cat([self.rows(row, row + 1).prefill(*own) for row, own in enumerate(each)])

    def decode(self, ids: Tensor) -> Tensor:
        """Add one token to each row, and return the logits of the next."""
        buffers = self._buffers
        if self._launch is None:
            self._launch = self._launcher(buffers, torch.zeros(1, dtype=torch.int64))
        buffers["input_ids"].copy_(ids)
        logits = self._launch()
        buffers["cache_lengths"].add_(1)
        buffers["position_ids"].add_(1)
        return logits

    def undo(self) -> None:
        """Give back the slots of the last `decode`, so that it can be timed again. States keep its token."""
        self._buffers["cache_lengths"].sub_(1)
        self._buffers["position_ids"].sub_(1)

    def park(self, row: int, length: int) -> None:
        """Let the next `decode` pass over a row. It spoils only its states, and the slot at `length`."""
        self._buffers["cache_lengths"][row].fill_(length)
        self._buffers["position_ids"][row].zero_()

    def truncate(self, length: int, written: int) -> None:
        """As `clear`, but keep the keys and values before `length`. None after `written` were ever set."""
        dropped = torch.arange(length, written + 1, device=self._device)
        for tensor in self.slotted:
            tensor.index_fill_(2, dropped % tensor.shape[2], 0)
        others = [one for name, one in self._buffers.items() if name not in ("cache_keys", "cache_values")]
        for tensor in pytree.tree_leaves(others):
            tensor.zero_()

    def copy_slots(self, sources: Tensor, targets: Tensor | slice, length: int) -> None:
        """Copy the first keys and values of some rows to others, all at once."""
        for tensor in self.slotted:
            tensor[targets, :, :length] = tensor[:, :, :length][sources]

    def reorder(self, rows: Tensor) -> None:
        """Reorder the rows for beam search. The beams of a prompt share their context."""
        self.copy_slots(rows, slice(None), int(self._buffers["cache_lengths"].max()))
        for tensor in (*self.states, self._buffers["cache_lengths"], self._buffers["position_ids"]):
            tensor.copy_(tensor[rows])

    def _widened(self, chunk: Mapping[str, Tensor]) -> dict[str, Any]:
        """Return the step's arguments for a chunk. A model that takes images may have been given none."""
        count = chunk["input_ids"].shape[1]
        blank = {
            name: pytree.tree_map(lambda one: one.repeat_interleave(count, 1), self._buffers[name])
            for name in IMAGE_INPUTS
            if name in self._buffers and name not in chunk
        }
        return self._buffers | blank | dict(chunk)

    def _launcher(self, arguments: Mapping[str, Any], wanted: Tensor) -> Callable[[], Tensor]:
        """Return a function that runs the step on these tensors, and returns the logits."""
        program, caches = self._program, [one for name in UPDATED for one in arguments.get(name, ())]
        inputs = program.signature.flatten((), {**arguments, "logit_indices": wanted.to(self._device)})
        run = program.launcher(inputs, self._device, self._simulate)
        if sum(len(engine.aliases) for engine in program.engines) == len(caches):
            return lambda: run()[0]

        def run_and_copy() -> Tensor:
            # Where PyTorch updates a cache, it makes a new tensor.
            logits, *updated = run()
            for cache, result in zip(caches, updated, strict=True):
                cache.copy_(result)
            return logits

        return run_and_copy


def _part(tensors: Any, *index: slice) -> Any:
    return pytree.tree_map_only(Tensor, lambda one: one[index], tensors)


class GrowingCache:
    """The step's own outputs, which are longer after each call."""

    def __init__(self, program: Program, rows: int, device: torch.device, simulate: bool) -> None:
        self._program, self._simulate, specs = program, simulate, specs_of(program)
        self._past = Past.empty(rows, specs["past_keys"], specs["past_values"], device)

    def prefill(
        self,
        ids: Tensor,
        mask: Tensor,
        positions: Tensor | None = None,
        images: None = None,
        every_logit: bool = False,
    ) -> Tensor:
        past, count = self._past, ids.shape[1]
        ids, mask = ids.to(past.mask.device), mask.to(past.mask.device)
        whole = torch.cat([past.mask, mask], 1)
        positions = count_positions(whole, skip_padding=True)[:, -count:] if positions is None else positions
        wanted = torch.arange(0 if every_logit else count - 1, count, device=ids.device)
        result = self._program.call((), past.arguments(ids, mask, positions, wanted), self._simulate)
        self._past = Past(whole, result["keys"], result["values"])
        return result["logits"]

    def prefill_in_chunks(self, ids: Tensor, images: None, every_logit: bool) -> Chunks:
        """Its step takes a whole prompt."""
        yield ids.shape[1], self.prefill(ids, torch.ones_like(ids), every_logit=every_logit)

    def decode(self, ids: Tensor) -> Tensor:
        return self.prefill(ids, torch.ones_like(ids))

    def undo(self) -> None:
        mask, *sides = self._past
        self._past = Past(mask[:, :-1], *([one[:, :, :-1].contiguous() for one in side] for side in sides))

    def reorder(self, rows: Tensor) -> None:
        self._past = self._past.of_rows(rows)


Cache = FixedCache | GrowingCache
