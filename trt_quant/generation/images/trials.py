"""The prompts on which a model shows how it takes images: of several shapes, alone and together."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from trt_quant.common.installed import require_packages
from trt_quant.data.image_prompts import ask_about
from trt_quant.errors import ExportError, TrtQuantError

_USUAL = (640, 640)
# Widths and heights. Processors choose their tiles by the size and by the ratio.
_OTHERS = (((1200, 900),), ((180, 520),), ((420, 140), (100, 130)), ((6, 6),))
_SMALLEST = 16
_NEEDS_PROCESSOR = "it has no processor that works. Save one beside the weights, or pass it as `processor`"


def usual_prompt(processor: Any) -> dict[str, Any]:
    return _prompt(processor, [_USUAL], 0)


def small_prompt(processor: Any) -> dict[str, Any]:
    """A narrow image makes few tiles."""
    return _prompt(processor, [(320, 80)], 0)


def trial_prompts(processor: Any, max_length: int) -> list[dict[str, Any]]:
    """Each prompt's images are shrunk until it fits, if that shortens it."""
    prompts = []
    for index, sizes in enumerate(((_USUAL,), *_OTHERS)):
        # A processor may refuse a tiny image, or a second one.
        with contextlib.suppress(*[TrtQuantError] * bool(index)):
            prompt = _prompt(processor, sizes, index)
            while _length(prompt) > max_length and min(map(min, sizes)) >= 2 * _SMALLEST:
                sizes = tuple((width * 2 // 3, height * 2 // 3) for width, height in sizes)
                smaller = _prompt(processor, sizes, index)
                prompt = smaller if _length(smaller) < _length(prompt) else prompt
            prompts.append(prompt)
    return prompts


def _length(prompt: dict[str, Any]) -> int:
    return int(prompt["input_ids"].shape[1])


def _prompt(processor: Any, sizes: Sequence[tuple[int, int]], index: int) -> dict[str, Any]:
    require_packages("PIL", task="compiling a model that takes images", extra="media")
    from PIL import Image

    noise = np.random.default_rng(index)
    images = [
        Image.fromarray(noise.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize(one) for one in sizes
    ]
    return ask_about(processor, images, "What" + " is" * index + "?")


def prompts_without_processor(model: Any) -> tuple[list[dict[str, Any]], int]:
    """Return prompts for a model that needs only pixels of one size, and the number of an image's tokens."""
    try:
        vision, token = model.config.vision_config, model.config.image_token_id
        shape = getattr(vision, "num_channels", 3), vision.image_size, vision.image_size
        with FakeTensorMode(allow_non_fake_inputs=True):
            pixels = torch.empty(1, *shape, dtype=model.dtype, device=model.device)
            count = model.get_image_features(pixel_values=pixels, return_dict=True).pooler_output[0].shape[-2]
    except Exception as error:  # A model's code may raise anything.
        raise ExportError(_NEEDS_PROCESSOR) from error
    prompts, generator = [], torch.Generator().manual_seed(0)
    for images in (1, 2):
        ids = torch.tensor([([token] * count + [int(token == 0)]) * images])
        pixels = torch.randn(images, *shape, generator=generator)
        prompts.append({"input_ids": ids, "attention_mask": torch.ones_like(ids), "pixel_values": pixels})
        if "token_type_ids" in inspect.signature(model.forward).parameters:
            prompts[-1]["token_type_ids"] = (ids == token).long()
    return prompts, count
