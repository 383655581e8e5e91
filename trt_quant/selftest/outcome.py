"""The outcome of a recipe in the self-test."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

PASSED, SKIPPED, FAILED = "passed", "skipped", "failed"


@dataclass
class Outcome:
    """The outcome of a recipe.

    Attributes:
        status: "skipped" if the machine lacks the recipe's library or format, or the library itself refuses.
        step: The last one that was begun: "quantize", "build", "check" or "time".
        details: What the steps found, as JSON values.
    """

    recipe: str
    status: str = FAILED
    step: str = "start"
    reason: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
