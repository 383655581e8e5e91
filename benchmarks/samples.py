"""Small sets of texts, pictures and speech that need no download, as files for the command line.

Each function writes data to calibrate on and other data to judge on, and returns the two paths.
"""

from __future__ import annotations

import importlib.util
import shutil
import subprocess
from pathlib import Path

from benchmarks import texts
from trt_quant.errors import TrtQuantError

_QUESTIONS = ("How does a glacier form?", "What goes into tomato soup?")
_MANUAL_QUESTIONS = ("How is an exception handled?", "What does a class definition do?")
# Photographs that come with scikit-image. scikit-learn has two more.
_PHOTOGRAPHS = (
    "chelsea.png",
    "motorcycle_left.png",
    "astronaut.png",
    "coffee.png",
    "rocket.jpg",
    "camera.png",
)
_SPOKEN_WORDS = 12


def sentences(folder: Path, model: str, count: int) -> tuple[Path, Path]:
    files = folder / "calibration.txt", folder / "held-out.txt"
    for file, lines in zip(files, (texts.manual()[:count], texts.sentences()), strict=True):
        file.write_text("\n".join(lines), encoding="utf-8")
    return files


def pairs(folder: Path, model: str, count: int) -> tuple[Path, Path]:
    """Each passage behind a question, as a reranker takes them."""
    import transformers
    from safetensors.torch import save_file

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    files = folder / "calibration.safetensors", folder / "held-out.safetensors"
    sources = (_MANUAL_QUESTIONS, texts.manual()[:count]), (_QUESTIONS, texts.sentences())
    for file, (questions, passages) in zip(files, sources, strict=True):
        asked = [questions[index % len(questions)] for index in range(len(passages))]
        encoded = tokenizer(
            asked, passages, padding=True, truncation=True, max_length=128, return_tensors="pt"
        )
        save_file(dict(encoded), file)
    return files


def pictures(folder: Path, model: str, count: int) -> tuple[Path, Path]:
    """`count` photographs for each of the two uses."""
    photographs = [_package("skimage", "scikit-image") / "data" / name for name in _PHOTOGRAPHS]
    photographs += sorted((_package("sklearn", "scikit-learn") / "datasets/images").glob("*.jpg"))
    folders = folder / "calibration", folder / "held-out"
    for start, target in enumerate(folders):
        target.mkdir()
        for file in photographs[start::2][:count]:
            shutil.copy(file, target)
    return folders


def speech(folder: Path, model: str, count: int) -> tuple[Path, Path]:
    """`count` synthetic utterances of a few seconds for each of the two uses."""
    if not shutil.which("espeak-ng"):
        raise TrtQuantError("the speech models need espeak-ng, to speak", remedy="Install it.")
    folders = folder / "calibration", folder / "held-out"
    for target, lines in zip(folders, (texts.manual(), texts.sentences()), strict=True):
        target.mkdir()
        for index, line in enumerate(lines[:count]):
            words = " ".join(line.split()[:_SPOKEN_WORDS])
            subprocess.run(["espeak-ng", "-s", "150", "-w", target / f"{index}.wav", "--", words], check=True)
    return folders


def _package(name: str, distribution: str) -> Path:
    if (found := importlib.util.find_spec(name)) is None or found.origin is None:
        raise TrtQuantError(
            f"the pictures come with {distribution}", remedy=f"Run: pip install {distribution}"
        )
    return Path(found.origin).parent
