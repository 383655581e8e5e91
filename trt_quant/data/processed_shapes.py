"""Asks a checkpoint's processor which tensors it makes of images or sound, by giving it blank ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from trt_quant.checkpoints.preprocessors import has_processor, load_processor
from trt_quant.common.quiet import quiet, warn
from trt_quant.common.text import first_line
from trt_quant.data import media
from trt_quant.errors import TrtQuantError
from trt_quant.signature.shapes import InputShape, Range

# Widths and heights. The engine is tuned for the first, and the others reach to 3:1 in both directions.
_IMAGES = ((640, 480), (480, 640), (512, 512), (960, 320), (320, 960))
_USUAL_SECONDS = 5


def processed_shapes(model: Any, kind: str) -> list[InputShape]:
    """Return the ranges of one sample's tensors, without the batch. Nothing if no processor settles them."""
    if not has_processor(model):
        return []
    try:
        with quiet():
            samples = _of_images(model) if kind == "images" else _of_audio(model)
    except Exception as error:  # Each processor has its own errors.
        cause = error.cause if isinstance(error, TrtQuantError) else first_line(error)
        warn(f"the checkpoint's processor can't tell the inputs' shapes: {cause}. --input sets them.")
        return []
    names = [name for name, one in samples[0].items() if isinstance(one, Tensor)] if samples else []
    return [_covering(name, [sample[name] for sample in samples]) for name in names]


def _of_images(model: Any) -> list[Mapping[str, Any]]:
    processor = load_processor(model, "AutoImageProcessor")
    from PIL import Image

    sizes = (*_IMAGES, (2 * _IMAGES[0][0], 2 * _IMAGES[0][1]))
    *samples, doubled = (
        processor(images=[Image.new(media.image_mode(model), size)], return_tensors="pt") for size in sizes
    )
    # One that does not resize sets no limits. One that makes tiles or frames needs more than a size.
    shape = samples[0]["pixel_values"].shape
    return samples if len(shape) == 4 and shape == doubled["pixel_values"].shape else []


def _of_audio(model: Any) -> list[Mapping[str, Any]]:
    processor = load_processor(model, "AutoFeatureExtractor")
    rate = processor.sampling_rate
    return [
        processor(np.zeros(int(seconds * rate), np.float32), sampling_rate=rate, return_tensors="pt")
        for seconds in (_USUAL_SECONDS, media.SHORTEST_SECONDS, media.LONGEST_SECONDS)
    ]


def _covering(name: str, tensors: Sequence[Tensor]) -> InputShape:
    axes = zip(*(tensor.shape[1:] for tensor in tensors), strict=True)
    # Floats get the model's type.
    dtype = None if tensors[0].is_floating_point() else str(tensors[0].dtype).removeprefix("torch.")
    return InputShape(name, tuple(Range(min(sizes), sizes[0], max(sizes)) for sizes in axes), dtype)
