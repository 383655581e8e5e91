"""Remembers which tokens each row of a shared KV cache holds, and finds a new prompt's beginning there."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(eq=False)
class Held:
    """What one row holds. It outlasts the row's job.

    Attributes:
        tokens: Those that the row has read, in order.
        written: The furthest place that a step may have written, which going back does not lower.
        is_reusable: Whether its tokens alone decide its keys and values, and those are finite.
        is_long: Whether its rotary embedding has the factors for long texts.
        states: Copies of a hybrid's states, by the number of tokens that they follow.
        last_use: It counts up.
    """

    tokens: list[int] = field(default_factory=list)
    written: int = 0
    is_reusable: bool = False
    is_long: bool = False
    states: dict[int, Any] = field(default_factory=dict)
    last_use: int = 0

    def read(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self.written = max(self.written, len(self.tokens))


class Placement(NamedTuple):
    """The rows `sources` must be copied to `targets`, all at once, before a prompt's prefill.

    Attributes:
        extent: How many places those rows may have written.
        common: The most tokens that any row has in common with the prompt, reusable or not.
    """

    sources: list[int]
    targets: list[int]
    extent: int
    common: int


class Prefixes:
    """It only decides, and touches no tensor.

    `ring` is the number of slots of the cache's smallest ring, if it has one. Each has room for its
    window and a `chunk`.
    """

    def __init__(self, rows: int, chunk: int, ring: int | None, has_states: bool) -> None:
        self.held, self._clock = [Held() for _ in range(rows)], itertools.count(1)
        self._chunk, self._ring, self._has_states = chunk, ring, has_states

    def place(self, prompt: Sequence[int], is_long: bool, free: Sequence[int]) -> Placement:
        """Give a prompt the first free row, since a step runs all rows up to the last busy one.

        That row then holds the longest beginning of the prompt that any row had. What it held before takes
        the place of the free row that was used longest ago.
        """
        commons = [
            _common(held.tokens, prompt) if held.is_reusable and held.is_long == is_long else 0
            for held in self.held
        ]
        # The last token gives the logits. A hybrid needs two, since a step of one token decodes.
        most = len(prompt) - 1 - self._has_states
        usable = [
            self._usable(held, min(count, most)) for held, count in zip(self.held, commons, strict=True)
        ]
        row, kept = free[0], max(usable)
        source = max(range(len(usable)), key=lambda one: (usable[one], one == row))
        spare = (
            one for one in (row, source, *free) if one in free and not self._is_missed(one, commons[one])
        )
        given_up = next(spare, min(free, key=lambda one: self.held[one].last_use))
        moves = {given_up: row} | {row: source}
        origin, extent = self.held[source], 1 + max(self.held[one].written for one in (row, source, given_up))
        self.held[given_up] = self.held[row]
        states = {count: saved for count, saved in origin.states.items() if count <= kept}
        self.held[row] = dataclasses.replace(
            origin, tokens=origin.tokens[:kept], is_reusable=True, is_long=is_long, states=states
        )
        moves = {target: one for target, one in moves.items() if target != one}
        return Placement(list(moves.values()), list(moves), extent, max(commons))

    def release(self, row: int) -> None:
        self.held[row].last_use = next(self._clock)

    def _is_missed(self, row: int, common: int) -> bool:
        """Whether a row has much that the new prompt will not. A chat's next turn replaces the last one."""
        held = self.held[row]
        return held.is_reusable and len(held.tokens) - common > min(common, self._chunk)

    def _usable(self, held: Held, common: int) -> int:
        """Return how many of the common tokens a row can go back to."""
        if self._has_states:
            common = max((count for count in held.states if count <= common), default=0)
        has_wrapped = self._ring is not None and held.written >= self._ring
        return 0 if has_wrapped and held.written - common >= self._chunk else max(common, 0)


def _common(first: Sequence[int], second: Sequence[int]) -> int:
    differences = itertools.compress(itertools.count(), map(operator.ne, first, second))
    return next(differences, min(len(first), len(second)))
