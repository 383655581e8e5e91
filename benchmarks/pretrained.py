"""Takes pretrained models through ``compile --quantize auto``, ``verify`` and ``evaluate``, as a user would.

It prints a Markdown table, a row at a time: ``python -m benchmarks.pretrained [MODEL ...]``.
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from benchmarks import samples
from trt_quant.checkpoints import resolve_folder
from trt_quant.cli.output import reporting_errors
from trt_quant.errors import TrtQuantError

TARGET = "sm89"


class Model(NamedTuple):
    """It is calibrated on `count` samples. `flags` go to `compile`; `image_size` replaces its processor's."""

    source: str
    write_data: Callable[[Path, str, int], tuple[Path, Path]]
    count: int
    flags: tuple[str, ...] = ()
    image_size: dict[str, int] | None = None


MODELS = {
    "minilm": Model("sentence-transformers/all-MiniLM-L6-v2", samples.sentences, 16),
    "reranker": Model("cross-encoder/ms-marco-MiniLM-L6-v2", samples.pairs, 16),
    "distilbert": Model("distilbert/distilbert-base-uncased-finetuned-sst-2-english", samples.sentences, 16),
    "vit": Model("google/vit-base-patch16-224", samples.pictures, 4),
    "dinov2": Model("facebook/dinov2-small", samples.pictures, 4),
    "resnet50": Model("microsoft/resnet-50", samples.pictures, 4),
    # At its own 800 to 1333 pixels, simulating it takes longer than all the others together.
    "detr": Model(
        "facebook/detr-resnet-50", samples.pictures, 2, image_size={"shortest_edge": 256, "longest_edge": 384}
    ),
    "whisper": Model("openai/whisper-tiny", samples.speech, 2),
    "wav2vec2": Model(
        "facebook/wav2vec2-base-960h", samples.speech, 2, ("--batch", "1", "--length", "1600..80000..160000")
    ),
}

HEADINGS = (
    "Model",
    "Weights",
    "Verified",
    "Quality",
    "SQNR",
    "Launches",
    "MB moved",
    "Estimated gain",
    "Time",
)
_MEASURES = {
    "rank_correlation": "rank correlation {:.4f}",
    "top1_agreement": "top-1 {:.1%}",
    "cosine": "cosine {:.4f}",
}


def command(*arguments: object) -> dict[str, Any]:
    """Run ``trt-quant``, and return its JSON. A failed verification is a result too."""
    line = [sys.executable, "-m", "trt_quant", *map(str, arguments), "--json"]
    done = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=False)
    result = json.loads(done.stdout or "{}")
    if not result or "error" in result:
        cause = result["error"]["message"] if result else f"it ended with code {done.returncode}"
        raise TrtQuantError(cause, where=f"trt-quant {arguments[0]}")
    return result


def measure(model: Model, run: Callable[..., dict[str, Any]] = command) -> dict[str, Any]:
    """Return the compiled file's report, its verification and its quality."""
    with tempfile.TemporaryDirectory() as name:
        file = Path(name, "model.trtq")
        calibration, held_out = model.write_data(Path(name), model.source, model.count)
        source = _with_image_size(model, Path(name, "checkpoint")) if model.image_size else model.source
        flags = "--calibration", calibration, "--compare-fp16", "--target", TARGET, "--simulator"
        return {
            "report": run("compile", source, "--quantize", "auto", *flags, *model.flags, "-o", file)[
                "report"
            ],
            "verification": run("verify", file, source),
            "quality": run("evaluate", file, source, "--data", held_out),
        }


def _with_image_size(model: Model, folder: Path) -> Path:
    file = shutil.copytree(resolve_folder(model.source), folder) / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"size": model.image_size}))
    return folder


def cells(report: dict[str, Any], verification: dict[str, Any], quality: dict[str, Any]) -> list[str]:
    cost, fp16 = report["cost"], report["fp16_cost"]
    name = next(name for name in _MEASURES if quality[name] is not None)
    formats = Counter(
        str(layer["weight_format"]).split()[0] for layer in report["layers"] if layer["weight_bytes"]
    )
    return [
        ", ".join(f"{count} {format}" for format, count in formats.most_common()),
        "yes" if verification["passed"] else "**no**",
        f"{_MEASURES[name].format(float(quality[name]))} of {quality['predictions']}",
        f"{float(quality['sqnr_db']):.1f} dB",
        f"{cost['launches']} / {fp16['launches']}",
        f"{cost['bytes_moved'] / 1e6:.0f} / {fp16['bytes_moved'] / 1e6:.0f}",
        f"{fp16['estimated_ms'] / cost['estimated_ms']:.2f}x",
    ]


def _print_row(row: Sequence[str]) -> None:
    print("|", " | ".join(row), "|", flush=True)


@reporting_errors
def main(
    models: Annotated[list[str] | None, typer.Argument(help=f"Among {', '.join(MODELS)}.")] = None,
) -> None:
    if unknown := set(models or ()) - MODELS.keys():
        raise TrtQuantError(f"{min(unknown)!r} is no model here", remedy=f"Choose among {', '.join(MODELS)}.")
    _print_row(HEADINGS)
    _print_row(["---"] * len(HEADINGS))
    has_failed = False
    for name in models or MODELS:
        started = time.monotonic()
        try:
            results = measure(MODELS[name])
            row, has_failed = cells(**results), has_failed or not results["verification"]["passed"]
        except TrtQuantError as error:
            row, has_failed = [str(error), *[""] * (len(HEADINGS) - 3)], True
        _print_row([f"`{name}`", *row, f"{time.monotonic() - started:.0f} s"])
    if has_failed:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
