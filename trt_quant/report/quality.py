"""What `evaluate` returns."""

from __future__ import annotations

import dataclasses
import math
import os
from dataclasses import dataclass
from typing import Any

from rich.console import Group
from rich.text import Text

from trt_quant.report.text import as_plain_text, table

HEADINGS = ("Measure", "Model", "Reference")


@dataclass(frozen=True)
class Sample:
    """The measures for one row of a batch: a text, a window of text, an image."""

    sqnr_db: float
    cosine: float
    top1_agreement: float | None = None
    kl: float | None = None


@dataclass(frozen=True, repr=False)
class Quality:
    """How close a model stays to its reference on some data. A measure that does not fit the output is None.

    Attributes:
        sqnr_db: The signal-to-quantization-noise ratio (SQNR), in the output where it is lowest.
        cosine: The mean cosine similarity. Hidden states of text are first averaged over each text's tokens.
            With one score a row, it is that of all the scores about their mean: Pearson's correlation.
        top1_agreement: The share of the predictions with the same best class or token.
        kl: The Kullback-Leibler divergence from the reference, in nats per token or prediction.
        perplexity: Of a causal language model on the data.
        score: What the user's metric returned.
        predictions: How many tokens or rows the means are over.
        samples: The measures for each row, in the data's order.
        rank_correlation: Spearman's, over all the rows, for a model with one score a row.
    """

    sqnr_db: float
    cosine: float
    top1_agreement: float | None = None
    kl: float | None = None
    perplexity: float | None = None
    reference_perplexity: float | None = None
    score: float | None = None
    reference_score: float | None = None
    predictions: int = 0
    samples: list[Sample] = dataclasses.field(default_factory=list)
    rank_correlation: float | None = None

    def rows(self) -> list[tuple[str, str, str]]:
        """Return the measures as text, under `HEADINGS`."""
        measures = (
            ("Your metric", "{:.6g}", self.score, self.reference_score),
            ("Perplexity", "{:.2f}", self.perplexity, self.reference_perplexity),
            ("KL divergence, nats", "{:.3g}", self.kl, None),
            ("Top-1 agreement", "{:.1%}", self.top1_agreement, None),
            ("Rank correlation", "{:.4f}", self.rank_correlation, None),
            (
                "Cosine" if self.rank_correlation is None else "Cosine about the mean",
                "{:.5f}",
                self.cosine,
                None,
            ),
            ("Signal to noise", "{:.1f} dB", self.sqnr_db, None),
        )
        return [
            (name, form.format(own), "" if other is None else form.format(other))
            for name, form, own, other in measures
            if own is not None
        ]

    def describe_data(self) -> str:
        count = len(self.samples)
        tokens = f", with {self.predictions} predictions" if self.predictions != count else ""
        return f"Measured on {count} sample{'s' * (count != 1)}{tokens}"

    def to_dict(self) -> dict[str, Any]:
        """Return plain data, fit for JSON, which has no infinity: such a figure is "inf", "-inf" or "nan"."""

        def plain(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {n: str(v) if isinstance(v, float) and not math.isfinite(v) else v for n, v in fields}

        return dataclasses.asdict(self, dict_factory=plain)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page with plots. `Report.save_html` puts them beside an engine's report."""
        from trt_quant.report import html
        from trt_quant.report.page import quality_section

        html.write_page(path, html.page("Evaluation", *quality_section(self)))

    def __rich__(self) -> Any:
        return Group(table(HEADINGS, self.rows()), Text(self.describe_data()))

    def __repr__(self) -> str:
        return as_plain_text(self)
