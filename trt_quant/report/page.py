"""A report or an evaluation as one HTML page."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from trt_quant.common.text import format_bytes
from trt_quant.errors import TrtQuantError
from trt_quant.report import html
from trt_quant.report.html import Bar, Markup, element
from trt_quant.report.quality import HEADINGS, Quality
from trt_quant.report.text import (
    KERNEL_HEADINGS,
    LEFT_OUT_HEADINGS,
    format_ms,
    group_advice,
    kernel_rows,
    left_out_rows,
    summary,
)

if TYPE_CHECKING:
    from trt_quant.report import LayerReport, Report
    from trt_quant.report.verification import Verification

_MODE_COLOURS = {"native": html.GREEN, "weight_only": html.BLUE, "emulated": html.ORANGE, "torch": html.RED}
_NAMES_SHOWN = 3
_LENGTH = "A bar's length is the noise's amplitude, so longer is worse."

_WORST_SHOWN = 10
_SMALLEST_LOSS = 1e-9


def report_page(report: Report, verification: Verification | None, quality: Quality | None = None) -> Markup:
    if not isinstance(quality, Quality | None):
        raise TrtQuantError(
            f"`quality` is a {type(quality).__name__}", remedy="Pass what trt_quant.evaluate() returns."
        )
    if verification is not None and not hasattr(verification, "ranking"):
        raise TrtQuantError(
            f"`verification` is a {type(verification).__name__}",
            remedy="Pass what trt_quant.verify() returns.",
        )
    layers = [*report.embeddings, *report.layers]
    sources = f"Quantized by: {', '.join(report.sources)}" if report.sources else "Not quantized"
    return html.page(
        "Compilation report",
        *(element("p", line) for line in (sources, *summary(report))),
        *(quality_section(quality) if quality is not None else ()),
        *_advice(report),
        *_kernels(report),
        *_bytes(layers),
        *(_measured_errors(verification) if verification is not None else ()),
        *_estimated_errors(layers),
        *_tables(report, layers),
    )


def _advice(report: Report) -> Iterator[Markup]:
    yield element("h2", "What will cost speed")
    rows = [
        (group.describe_size(), _names(group.names), group.entry.problem, group.entry.change)
        for group in group_advice(report.advice)
    ]
    yield (
        html.table(("Estimated", "Modules", "Problem", "Change"), rows)
        if rows
        else element("p", "Nothing found.")
    )


def _names(names: Sequence[str]) -> Markup:
    shown, rest = (
        [element("code", name) for name in part] for part in (names[:_NAMES_SHOWN], names[_NAMES_SHOWN:])
    )
    if rest:
        shown.append(element("details", element("summary", f"{len(rest)} more"), *rest))
    return element("div", *shown)


def _kernels(report: Report) -> Iterator[Markup]:
    if not report.kernels:
        return
    by_kind: dict[str, float] = {}
    for kernel in report.kernels:
        by_kind[kernel.kind] = by_kind.get(kernel.kind, 0) + kernel.estimated_ms
    bars = [
        Bar(kind, time, format_ms(time), html.ORANGE if kind == "dequantize" else html.BLUE)
        for kind, time in by_kind.items()
    ]
    note = "From bytes, multiply-adds and launches, with a data sheet's rates. It is not a measurement."
    yield from html.section("Estimated time by kind of kernel", note, bars)
    yield element("h2", "Kernels")
    yield html.table(KERNEL_HEADINGS, kernel_rows(report.kernels))
    rows = (
        (
            element("code", kernel.name),
            _names([name or "(model)" for name in kernel.layers]),
            format_bytes(kernel.bytes_moved),
        )
        for kernel in report.kernels
    )
    yield element(
        "details",
        element("summary", "Each launch, in order"),
        html.table(("Kernel", "Modules", "Bytes moved"), rows),
    )


def _layer_bar(layer: LayerReport, value: float, text: str) -> Bar:
    return Bar(layer.name or "(model)", value, text, _MODE_COLOURS.get(layer.mode, html.GREY), layer.mode)


def _bytes(layers: Sequence[LayerReport]) -> Iterator[Markup]:
    bars = [
        _layer_bar(one, one.weight_bytes, format_bytes(one.weight_bytes))
        for one in layers
        if one.weight_bytes
    ]
    yield from html.section(
        "Bytes by layer", "Weights with their scales. A tied weight shows in each of its layers.", bars
    )


def _amplitude(sqnr_db: float) -> float:
    """Convert a signal-to-noise ratio to the noise's share of the signal, at most 1."""
    return float(10 ** (-max(sqnr_db, 0) / 20))


def _estimated_errors(layers: Sequence[LayerReport]) -> Iterator[Markup]:
    figures = [(layer, layer.weight_sqnr_db) for layer in layers if layer.weight_sqnr_db is not None]
    bars = [_layer_bar(layer, _amplitude(figure), f"{figure:.1f} dB") for layer, figure in figures]
    note = f"Signal to rounding noise, estimated from each weight's codes and scales. {_LENGTH}"
    yield from html.section("Weight error by layer", note, bars)


def _measured_errors(verification: Verification) -> Iterator[Markup]:
    bars = [
        Bar(e.name or "(model)", _amplitude(e.sqnr_db), f"{e.sqnr_db:.1f} dB") for e in verification.ranking
    ]
    note = f"Each layer against the float layer, on the same input, the worst first. {_LENGTH}"
    yield from html.section("Quantization error by layer", note, bars)
    bars = [
        Bar(
            check.name or "(model)",
            _amplitude(check.sqnr_db) / _amplitude(check.required_db) if check.passed else 1,
            f"{check.sqnr_db:.1f} dB",
            *((html.GREEN, "passed") if check.passed else (html.RED, "failed")),
        )
        for check in (*verification.layers, *(check for check in verification.others if not check.passed))
    ]
    verdict = "passed" if verification.passed else "failed"
    note = f"The network against the quantized model: verification {verdict}. A full bar is a failure."
    yield from html.section("Conversion error by layer", note, bars, full=1)


def _tables(report: Report, layers: Sequence[LayerReport]) -> Iterator[Markup]:
    columns: dict[str, Sequence[str]] = {
        "Layer": [element("code", layer.name or "(model)") for layer in layers],
        "Kind": [layer.kind for layer in layers],
        "Input": [layer.input_format or "" for layer in layers],
        "Weight": [layer.weight_format for layer in layers],
        "Mode": [layer.mode for layer in layers],
        "Kernel": [layer.precision or "" for layer in layers],
        "Reason": [layer.reason or "" for layer in layers],
    }
    if filled := {heading: cells for heading, cells in columns.items() if any(cells)}:
        yield element("h2", "Layers")
        yield html.table(list(filled), zip(*filled.values(), strict=True))
    if report.left_out:
        yield element("h2", "Left out")
        yield html.table(LEFT_OUT_HEADINGS, left_out_rows(report))
    if report.fallbacks:
        rows = ((element("code", e.name or "(model)"), e.operator, e.reason) for e in report.fallbacks)
        yield element("h2", "Left to PyTorch")
        yield html.table(("Module", "Operator", "Reason"), dict.fromkeys(rows))


def quality_section(quality: Quality) -> Iterator[Markup]:
    yield element("h2", "Quality against the reference")
    yield element("p", f"{quality.describe_data()}.", class_="note")
    yield html.table(HEADINGS, quality.rows())
    yield from _pair("Perplexity", "Lower is better.", quality.perplexity, quality.reference_perplexity)
    yield from _pair("Your metric", "Higher is better.", quality.score, quality.reference_score)
    name = "1 - cosine" if quality.kl is None else "KL divergence"
    losses = [1 - sample.cosine if sample.kl is None else sample.kl for sample in quality.samples]
    losses = [math.inf if math.isnan(loss) else max(loss, 0) for loss in losses]
    yield from html.section(f"Samples by {name}", "How many samples fall in each range.", _histogram(losses))
    worst = sorted(enumerate(losses), key=lambda item: -item[1])[:_WORST_SHOWN]
    longest = max(filter(math.isfinite, losses), default=0) or 1
    bars = [Bar(f"sample {index}", min(loss, longest), f"{loss:.3g}", html.ORANGE) for index, loss in worst]
    yield from html.section("The worst samples", f"By {name}. They count from 0, in the data's order.", bars)


def _pair(title: str, note: str, own: float | None, other: float | None) -> Iterator[Markup]:
    if own is not None and other is not None and math.isfinite(own + other):
        figures = ("model", own, html.BLUE), ("reference", other, html.GREY)
        yield from html.section(title, note, [Bar(n, abs(v), f"{v:.4g}", colour) for n, v, colour in figures])


def _histogram(losses: Sequence[float]) -> list[Bar]:
    """Count the samples in bins that double in width."""
    finite = [max(loss, _SMALLEST_LOSS) for loss in losses if math.isfinite(loss)]
    counts = Counter(math.floor(math.log2(loss)) for loss in finite)
    bars = [
        Bar(f"up to {2.0 ** (power + 1):.2g}", counts[power], str(counts[power]))
        for power in range(min(counts, default=0), max(counts, default=-1) + 1)
    ]
    broken = len(losses) - len(finite)
    return [*bars, Bar("not finite", broken, str(broken), html.RED)] if broken else bars
