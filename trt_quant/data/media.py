"""Reads images and audio, and batches them with the checkpoint's processor."""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from torch import Tensor

from trt_quant.checkpoints.preprocessors import load_processor
from trt_quant.common.installed import require_packages
from trt_quant.common.text import first_line
from trt_quant.errors import TrtQuantError

SHORTEST_SECONDS, LONGEST_SECONDS = 0.1, 30
KINDS = {"input_ids": "text", "pixel_values": "images", "input_features": "audio", "input_values": "audio"}
"""What a model of transformers takes, by the name of its main input."""

_REMOVE = "Remove it, or save it again."


def read_image(file: Path | IO[bytes], mode: str) -> Any:
    """Return an upright PIL image in the mode, such as "RGB"."""
    require_packages("PIL", task="reading images", extra="media")
    from PIL import Image

    where = "an image's data" if hasattr(file, "read") else str(file)
    with _reading_image(where), Image.open(file) as opened:
        return _in_mode(opened, mode, where)


def image_in(item: Any) -> Any:
    """Return the PIL image that an item is or holds, as a dataset's does beside its label, or else None."""
    if (pil := sys.modules.get("PIL.Image")) is None:
        return None
    parts = item.values() if isinstance(item, Mapping) else item if isinstance(item, tuple | list) else [item]
    images = [part for part in parts if isinstance(part, pil.Image)]
    if len(images) > 1:
        cause = f"an item of the data holds {len(images)} images"
        raise TrtQuantError(cause, remedy="Pass a flat list of the images that the model takes.")
    return images[0] if images else None


@contextlib.contextmanager
def _reading_image(where: str) -> Iterator[None]:
    from PIL import Image

    try:
        yield
    # PIL asserts that an image's file is still open.
    except (OSError, ValueError, SyntaxError, AssertionError, Image.DecompressionBombError) as error:
        cause = f"it can't be read as an image ({first_line(error)})"
        raise TrtQuantError(cause, where=where, remedy=_REMOVE) from error


def _in_mode(opened: Any, mode: str, where: str) -> Any:
    from PIL import Image, ImageMode, ImageOps

    # Apply the EXIF orientation, to a copy.
    image = ImageOps.exif_transpose(opened)
    sample = np.dtype(ImageMode.getmode(image.mode).typestr)
    if sample.kind not in "bu":
        raise TrtQuantError(
            f"its pixels are {sample.name}, and nothing says which value is white",
            where=where,
            remedy="Save it with 8 or 16 unsigned bits, or pass batches of tensors.",
        )
    if sample.itemsize == 2:
        # Converting would clip 16 bits to 8, and not scale them.
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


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
    if len(samples) < SHORTEST_SECONDS * own_rate:
        raise TrtQuantError(f"it is shorter than {SHORTEST_SECONDS} s", where=str(file), remedy=_REMOVE)
    common = math.gcd(rate, own_rate)
    return samples if rate == own_rate else resample_poly(samples, rate // common, own_rate // common)


def image_mode(model: Any) -> str:
    channels = getattr(model.config, "num_channels", None)
    # timm's form.
    channels = channels or getattr(model.config, "pretrained_cfg", {}).get("input_size", [3])[0]
    return "L" if channels == 1 else "RGB"


def image_batches(model: Any, items: Iterable[Any], rows: int) -> Iterator[dict[str, Tensor]]:
    """`items` are files, or what `image_in` finds an image in."""
    processor, mode = load_processor(model, "AutoImageProcessor"), image_mode(model)
    named = ((str(one) if isinstance(one, Path) else f"image {i}", one) for i, one in enumerate(items))
    # Each is read at once, since a generator may close it before it yields the next.
    images = ((where, image_of(item, mode, where)) for where, item in named)
    while group := list(itertools.islice(images, rows)):
        yield from _processed(processor, group)


def _processed(processor: Any, images: Sequence[tuple[str, Any]]) -> list[dict[str, Tensor]]:
    """Return one batch, or one for each image if the processor leaves them with different sizes."""
    try:
        return [dict(processor(images=[image for _, image in images], return_tensors="pt"))]
    except (ValueError, RuntimeError, TypeError) as error:
        if len(images) == 1:
            cause = f"the checkpoint's processor fails on it ({first_line(error)})"
            raise TrtQuantError(cause, where=images[0][0], remedy=_REMOVE) from error
    return [batch for one in images for batch in _processed(processor, [one])]


def image_of(item: Any, mode: str, where: str) -> Any:
    if isinstance(item, Path):
        return read_image(item, mode)
    if (image := image_in(item)) is None:
        raise TrtQuantError(f"it is a {type(item).__name__}", where=where, remedy="Pass PIL images only.")
    with _reading_image(where):
        return _in_mode(image, mode, where)


def audio_batches(model: Any, files: Sequence[Path]) -> Iterator[dict[str, Tensor]]:
    """Yield each file's first half minute as a batch of its own, so that nothing is padded to another."""
    processor = load_processor(model, "AutoFeatureExtractor")
    for file in files:
        samples = read_audio(file, processor.sampling_rate, LONGEST_SECONDS)
        yield dict(processor(samples, sampling_rate=processor.sampling_rate, return_tensors="pt"))
