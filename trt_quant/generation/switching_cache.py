"""The fixed cache of a model whose rotary embedding switches factors when a text passes some length."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trt_quant.errors import TrtQuantError
from trt_quant.generation.kv_cache import Chunks, FixedCache


class SwitchingCache(FixedCache):
    """With `refills`, a row that passes the `switch` while decoding is prefilled again from its tokens."""

    def __init__(self, *arguments: Any, switch: int, refills: bool) -> None:
        super().__init__(*arguments)
        self._switch, self._refills, rows = switch, refills, len(self._buffers["is_long"])
        self._tokens = torch.zeros(rows, switch + 1, dtype=torch.int64, device=self._device)
        # On the host, so that no step waits for the GPU to learn whether a row is at the switch.
        self._counts = torch.zeros(rows, dtype=torch.int64)
        self._has_images = False

    def rows(self, start: int, stop: int) -> FixedCache:
        view: Any = super().rows(start, stop)
        view._tokens, view._counts = self._tokens[start:stop], self._counts[start:stop]
        return view

    def prefill(
        self,
        ids: Tensor,
        mask: Tensor,
        positions: Tensor | None = None,
        images: Mapping[str, Any] | None = None,
        every_logit: bool = False,
    ) -> Tensor:
        self._note(ids, mask, positions, images)
        return super().prefill(ids, mask, positions, images, every_logit)

    def prefill_in_chunks(
        self, ids: Tensor, images: Mapping[str, Any] | None, every_logit: bool, start: int = 0
    ) -> Chunks:
        self._note(ids, torch.ones_like(ids), None, images)
        for stop, logits in super().prefill_in_chunks(ids, images, every_logit, start):
            if stop == ids.shape[1]:  # Steps of other rows may have passed over this one.
                self._note(ids, torch.ones_like(ids), None, images)
            yield stop, logits

    def _note(self, ids: Tensor, mask: Tensor, positions: Tensor | None, images: Any) -> None:
        self._counts.copy_(mask.bool().sum(1))
        # A direct call gives positions. It switches for the whole batch, as the model's forward does.
        longest = self._counts if positions is None else positions.max() + 1
        self._buffers["is_long"].copy_(longest > self._switch)
        self._has_images = bool(images)
        if self._refills:
            for kept, own, is_token in zip(self._tokens, ids, mask.bool(), strict=True):
                first = own[is_token][: len(kept)]
                kept[: len(first)] = first

    def decode(self, ids: Tensor) -> Tensor:
        if not self._refills:
            return super().decode(ids)
        slots = self._buffers["cache_lengths"].long().clamp(max=self._switch)
        self._tokens.scatter_(1, slots[:, None], ids.to(self._device))
        passing = (self._counts == self._switch).nonzero().flatten().tolist()
        if passing and self._has_images:
            raise TrtQuantError(
                f"a text with images grows beyond {self._switch} tokens, where its rotary embedding changes",
                remedy="Ask for fewer new tokens.",
            )
        logits = super().decode(ids)
        self._counts += 1
        for row in passing:
            text, own, logits = self._tokens[row : row + 1].clone(), self.rows(row, row + 1), logits.clone()
            own.clear()
            logits[row] = own.prefill(text, torch.ones_like(text))[0]
        return logits

    def undo(self) -> None:
        super().undo()
        # A timed step must not be the one that prefills again.
        self._counts.zero_()

    def park(self, row: int, length: int) -> None:
        super().park(row, length)
        self._counts[row] = 0

    def reorder(self, rows: Tensor) -> None:
        super().reorder(rows)
        self._tokens.copy_(self._tokens[rows])
