"""A report for a terminal: a summary that fits one screen, or the whole tables."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich.console import Group
from rich.padding import Padding
from rich.text import Text

from trt_quant.common.text import abridged, format_bytes, printable
from trt_quant.report.layer import LayerReport
from trt_quant.report.report import Report
from trt_quant.report.text import (
    KERNEL_HEADINGS,
    LEFT_OUT_HEADINGS,
    Details,
    group_advice,
    kernel_rows,
    left_out_rows,
    summary,
    table,
)

_BLOCK = re.compile(r"((?:[^.]+\.)*?)(\d+)\.(.+)")
_LEFT_OUT = {
    "float_weight": "Large weights that are not quantized",
    "unused_weights": "Weights that these inputs never reach",
}
_MOST_ROWS = 16
_MOST_NOTES = 3

_MODE_STYLES = {"native": "green", "weight_only": "green", "emulated": "yellow", "torch": "red"}
_NAMES_SHOWN = 4


def render_summary(report: Report) -> Group:
    """The layers with each repeated block once, then the memory, the gain, the advice and what fell back."""
    layers = [*report.embeddings, *report.layers]
    mode_of, reasons = _numbered_modes(layers)
    rows = _rows_by_block(layers, mode_of)
    if len(rows) > _MOST_ROWS:
        rows = _at_most(_MOST_ROWS, _rows_by_format(layers, mode_of), lambda more: (more, "", "", "", ""))
    headings = ("Layer", "Count", "Input", "Weight", "Mode")
    parts: list[Any] = (
        [table(headings, rows), *_lines(_at_most(_MOST_NOTES, reasons)), Text()] if rows else []
    )
    problems = _lines(_at_most(_MOST_NOTES, _fallbacks(report)) + _left_out(report), "red")
    return Group(*parts, *_lines(summary(report, _MOST_NOTES)), *_advice(report, _MOST_NOTES), *problems)


def render_details(report: Report) -> Details:
    """A row for each layer, kind of kernel and fallback."""
    layers = [*report.embeddings, *report.layers]
    mode_of, reasons = _numbered_modes(layers)
    headings = ["Layer", "Kind", "Input", "Weight", "Bytes", "Mode"]
    headings += ["Kernel"] if any(layer.precision for layer in layers) else []
    rows = [
        (
            layer.name or "(model)",
            layer.kind,
            layer.input_format or "",
            layer.weight_format,
            format_bytes(layer.weight_bytes) if layer.weight_bytes else "",
            mode_of(layer),
            layer.precision or "",
        )[: len(headings)]
        for layer in layers
    ]
    parts: list[Any] = [table(headings, rows), *_lines(reasons)] if rows else []
    if report.kernels:
        parts += [Text(), table(KERNEL_HEADINGS, kernel_rows(report.kernels)), Text()]
    if report.fallbacks:
        fallbacks = [(entry.name or "(model)", entry.operator, entry.reason) for entry in report.fallbacks]
        parts.append(table(("Left to PyTorch", "Operator", "Reason"), dict.fromkeys(fallbacks)))
    if report.left_out:
        parts.append(table(LEFT_OUT_HEADINGS, left_out_rows(report)))
    return Details(Group(*parts, *_lines(summary(report)), *_advice(report)))


def _numbered_modes(layers: Sequence[LayerReport]) -> tuple[Callable[[LayerReport], Text], list[str]]:
    """Return what makes a layer's cell for its mode, and the footnotes that those cells refer to."""
    reasons = list(dict.fromkeys(layer.reason for layer in layers if layer.reason))

    def mode_of(layer: LayerReport) -> Text:
        note = f" ({reasons.index(layer.reason) + 1})" if layer.reason else ""
        return Text(layer.mode + note, _MODE_STYLES.get(layer.mode, ""))

    return mode_of, [f"({number}) {reason}" for number, reason in enumerate(reasons, 1)]


def _rows_by_block(layers: Sequence[LayerReport], mode_of: Callable[[LayerReport], Text]) -> list[Any]:
    """Give ``layers.0.mlp`` and ``layers.1.mlp`` one row under ``layers.*``, if they are treated alike."""
    matches = [_BLOCK.fullmatch(layer.name) for layer in layers]
    indices = defaultdict(set)
    for found in filter(None, matches):
        indices[found[1]].add(found[2])
    # By block, then by name and treatment. A layer outside any repeated block is a block of its own.
    blocks: dict[str, dict[Any, list[LayerReport]]] = defaultdict(lambda: defaultdict(list))
    for layer, match in zip(layers, matches, strict=True):
        is_repeated = match and len(indices[match[1]]) > 1
        block, name = (f"{match[1]}*", f"  {match[3]}") if match and is_repeated else (layer.name,) * 2
        blocks[block][name, _treatment(layer)].append(layer)
    rows: list[Any] = []
    for block, groups in blocks.items():
        if block.endswith("*") and (count := len(indices[block[:-1]])):
            rows.append((f"{block} ({count} blocks)", "", "", "", ""))
        rows += _rows([(name or "(model)", group) for (name, _), group in groups.items()], mode_of)
    return rows


def _rows_by_format(layers: Sequence[LayerReport], mode_of: Callable[[LayerReport], Text]) -> list[Any]:
    """Give all layers that are treated alike one row, with the most work first."""
    groups = defaultdict(list)
    for layer in layers:
        groups[layer.kind, _treatment(layer)].append(layer)
    by_work = sorted(groups.values(), key=lambda group: -sum(layer.multiply_adds for layer in group))
    return _rows(
        [(f"{one[0].kind} layers" if one[1:] else one[0].name or "(model)", one) for one in by_work], mode_of
    )


def _treatment(layer: LayerReport) -> object:
    return layer.input_format, layer.weight_format, layer.mode, layer.reason


def _rows(groups: list[tuple[str, list[LayerReport]]], mode_of: Callable[[LayerReport], Text]) -> list[Any]:
    """The input's whole format is shown where rows of one name differ in it."""
    rows = []
    for name, (layer, *others) in groups:
        differs = any(name == other and layer.input_format != its[0].input_format for other, its in groups)
        given = layer.input_format if differs else layer.input_type
        rows.append((name, str(1 + len(others)), given or "", layer.weight_format, mode_of(layer)))
    return rows


def _advice(report: Report, most: int | None = None) -> Iterator[Any]:
    groups = group_advice(report.advice)
    if groups:
        measure = "estimated time" if report.advice[0].estimated_ms else "share of the multiply-adds"
        yield Text(f"\nWhat will cost speed, with its {measure}:", "bold")
    for group in groups[:most]:
        names = abridged(_without_indices(group.names) if most else group.names, 2 if most else _NAMES_SHOWN)
        yield Text(printable(f"{group.describe_size():>9}  {names}"), "yellow")
        yield Padding.indent(Group(*_lines((group.entry.problem, group.entry.change))), 11)
    if most and groups[most:]:
        yield Text(f"... and {len(groups) - most} more")


def _fallbacks(report: Report) -> list[str]:
    by_reason = defaultdict(list)
    for entry in report.fallbacks:
        by_reason[entry.reason].append(entry)
    lines = []
    for reason, entries in by_reason.items():
        operators = abridged(list(dict.fromkeys(entry.operator for entry in entries)), 2)
        names = abridged(_without_indices([entry.name or "(model)" for entry in entries]))
        lines.append(f"Left to PyTorch: {operators} in {names}: {reason}")
    return lines


def _left_out(report: Report) -> list[str]:
    lines = []
    for kind, words in _LEFT_OUT.items():
        if names := [one.name or "(model)" for one in report.left_out if one.kind == kind]:
            lines.append(f"{words}: {abridged(_without_indices(names), 2)}")
    return lines


def _without_indices(names: Sequence[str]) -> list[str]:
    """Write the names that differ only in their block's index once, as in ``layers.*.mlp (x32)``."""
    alike = defaultdict(list)
    for name in dict.fromkeys(names):
        alike[f"{match[1]}*.{match[3]}" if (match := _BLOCK.fullmatch(name)) else name].append(name)
    return [f"{pattern} (x{len(own)})" if own[1:] else own[0] for pattern, own in alike.items()]


def _at_most(count: int, items: list[Any], as_item: Callable[[str], Any] = str) -> list[Any]:
    return [*items[:count], as_item(f"... and {len(items) - count} more")] if items[count:] else items


def _lines(lines: Iterable[str], style: str = "") -> list[Text]:
    return [Text(printable(line), style) for line in lines]
