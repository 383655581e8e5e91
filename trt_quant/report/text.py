"""A report as tables for a terminal. Every cell is `Text`, so a module's name is never read as markup."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from trt_quant.report.report import Report

_MODE_STYLES = {"native": "green", "weight_only": "green", "emulated": "yellow", "torch": "red"}
_PLAIN_WIDTH = 1000


def render(report: Report) -> Group:
    layers = [*report.embeddings, *report.layers]
    reasons = list(dict.fromkeys(layer.reason for layer in layers if layer.reason))
    rows = [
        (
            layer.name or "(model)",
            layer.kind,
            layer.input_format or "",
            layer.weight_format,
            format_bytes(layer.weight_bytes) if layer.weight_bytes else "",
            Text(
                layer.mode + (f" ({reasons.index(layer.reason) + 1})" if layer.reason else ""),
                _MODE_STYLES.get(layer.mode, ""),
            ),
        )
        for layer in layers
    ]
    notes = [Text(f"({number}) {reason}") for number, reason in enumerate(reasons, 1)]
    parts = [table(("Layer", "Kind", "Input", "Weight", "Bytes", "Mode"), rows), *notes] if rows else []
    if report.fallbacks:
        fallbacks = [(entry.name or "(model)", entry.operator, entry.reason) for entry in report.fallbacks]
        parts.append(table(("Left to PyTorch", "Operator", "Reason"), dict.fromkeys(fallbacks)))
    return Group(*parts, *map(Text, _summary(report)))


def _summary(report: Report) -> Iterator[str]:
    if report.unused_quantizers:
        yield "Enabled quantizers that never ran: " + ", ".join(report.unused_quantizers)
    if shares := [f"{share:.1%} {mode}" for mode, share in report.shares.items() if share]:
        yield "Multiply-adds: " + ", ".join(shares)
    yield (
        f"{report.engine_count} engine{'s' * (report.engine_count != 1)}, {format_bytes(report.plan_bytes)} of plan "
        f"for {format_bytes(report.weight_bytes)} of weights; {report.tensorrt} for {', '.join(report.targets)}"
    )


def table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        result.add_column(heading, overflow="fold")
    for row in rows:
        result.add_row(*(Text(_printable(cell)) if isinstance(cell, str) else cell for cell in row))
    return result


def _printable(text: str) -> str:
    return text if text.isprintable() else text.encode("unicode_escape").decode()


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def as_plain_text(renderable: Any) -> str:
    stream = io.StringIO()
    Console(file=stream, width=_PLAIN_WIDTH, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in stream.getvalue().splitlines())
