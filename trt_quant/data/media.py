"""Reads image and audio files, and batches them with the checkpoint's processor."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from trt_quant.checkpoints.preprocessors import load_processor
from trt_quant.common.installed import require_packages
from trt_quant.common.text import first_line
from trt_quant.errors import TrtQuantError

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.1, 30
_REMOVE = "Remove it, or save it again."


def read_image(file: Path, mode: str) -> Any:
    """Return an upright PIL image in the mode, such as "RGB"."""
    require_packages("PIL", task="reading images", extra="media")
    from PIL import Image, ImageMode, ImageOps

    try:
        with Image.open(file) as opened:
            # Apply the EXIF orientation.
            image = ImageOps.exif_transpose(opened)
            sample = np.dtype(ImageMode.getmode(image.mode).typestr)
            if sample.kind not in "bu":
                raise TrtQuantError(
                    f"its pixels are {sample.name}, and nothing says which value is white",
                    where=str(file),
                    remedy="Save it with 8 or 16 unsigned bits, or pass batches of tensors.",
                )
            if sample.itemsize == 2:
                # Converting would clip 16 bits to 8, and not scale them.
                image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = f"it can't be read as an image ({first_line(error)})"
        raise TrtQuantError(cause, where=str(file), remedy=_REMOVE) from error


def read_audio(file: Path, rate: int, seconds: float) -> Any:
    """Return the first `seconds` of the sound, as one channel at this sampling rate."""
    require_packages("soundfile", "scipy", task="reading audio", extra="media")
    import soundfile
    from scipy.signal import resample_poly

    try:
        with soundfile.SoundFile(file) as sound:
            own_rate = sound.samplerate
            samples = sound.read(int(seconds * own_rate), dtype="float32", always_2d=True).mean(1)
    except (OSError, soundfile.SoundFileError) as error:
        cause = f"it can't be read as audio ({first_line(error)})"
        raise TrtQuantError(cause, where=str(file), remedy=_REMOVE) from error
    if len(samples) < _SHORTEST_SECONDS * own_rate:
        raise TrtQuantError(f"it is shorter than {_SHORTEST_SECONDS} s", where=str(file), remedy=_REMOVE)
    common = math.gcd(rate, own_rate)
    return samples if rate == own_rate else resample_poly(samples, rate // common, own_rate // common)


def image_batches(model: Any, files: Sequence[Path], rows: int) -> Iterator[dict[str, Tensor]]:
    processor = load_processor(model, "AutoImageProcessor")
    mode = "L" if getattr(model.config, "num_channels", 3) == 1 else "RGB"
    for start in range(0, len(files), rows):
        images = [read_image(file, mode) for file in files[start : start + rows]]
        try:
            yield dict(processor(images=images, return_tensors="pt"))
        except (ValueError, RuntimeError, TypeError) as error:
            cause = f"the checkpoint's processor fails on it or on the next images ({first_line(error)})"
            raise TrtQuantError(cause, where=str(files[start]), remedy="Pass images of one size.") from error


def audio_batches(model: Any, files: Sequence[Path]) -> Iterator[dict[str, Tensor]]:
    """Yield each file's first half minute as a batch of its own, so that nothing is padded to another."""
    processor = load_processor(model, "AutoFeatureExtractor")
    for file in files:
        samples = read_audio(file, processor.sampling_rate, _LONGEST_SECONDS)
        yield dict(processor(samples, sampling_rate=processor.sampling_rate, return_tensors="pt"))
