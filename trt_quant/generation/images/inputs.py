"""What a compiled language model takes of images, and the way from those to its step's inputs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trt_quant.errors import TrtQuantError
from trt_quant.generation.kv_cache import specs_of
from trt_quant.runtime.artifact import ENCODER, IMAGES, Artifact, LanguageModel


class ImageInputs:
    """Any language model has one. It imports transformers only when a prompt needs the processor or host."""

    def __init__(self, artifact: Artifact, description: LanguageModel) -> None:
        self.artifact, self.description = artifact, description

    @functools.cached_property
    def processor(self) -> Any:
        """The processor of texts with images. None if the model has none, or only an image processor."""
        if IMAGES not in self.artifact.attachments:
            return None
        from trt_quant.generation.images.processors import processor_in

        return processor_in(self.artifact)

    @functools.cached_property
    def host(self) -> Any:
        from trt_quant.generation.images.reading import open_host

        return open_host(self.artifact)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("processor", "host")}

    def check_taken(self) -> None:
        if not self.description.takes_images:
            why = f": {self.description.why_no_images}" if self.description.why_no_images else ""
            raise TrtQuantError(
                f"it takes no images{why}", where=self.artifact.file_name, remedy="Leave them out."
            )

    def check_present(self, has_images: bool) -> None:
        if self.description.needs_images and not has_images:
            raise TrtQuantError(
                "it takes only prompts with images, since its processor marks the text that sees ahead",
                where=self.artifact.file_name,
                remedy="Give each prompt an image.",
            )

    @property
    def names(self) -> Sequence[str]:
        """The model's arguments besides the token ids and their mask, which its processor makes."""
        return self.description.image_inputs or ("pixel_values",)

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if given.get("pixel_values") is not None:
            self.check_taken()
        return {name: given[name] for name in self.names if given.get(name) is not None}

    @property
    def length(self) -> int:
        """The tokens of one image, for a model with no whole processor."""
        return (
            self.description.image_length
            or self.artifact.programs[ENCODER].engines[-1].outputs[0].max_shape[0]
        )

    def encode(self, images: Mapping[str, Any], ids: Tensor, mask: Tensor, simulate: bool) -> dict[str, Any]:
        """Return the step's `IMAGE_INPUTS` for the result of `arguments`; nothing if that is empty."""
        if not images:
            return {}
        if IMAGES not in self.artifact.attachments:
            return self._with_one_tower(images["pixel_values"], ids, simulate)
        from trt_quant.generation.images.reading import on_engines, read_images

        inputs = {"input_ids": ids, "attention_mask": mask, **images}
        return read_images(self.artifact, self.host, inputs, on_engines(self.artifact, simulate))

    def _with_one_tower(self, pixel_values: Tensor, ids: Tensor, simulate: bool) -> dict[str, Any]:
        """An older file of LLaVA has one program, which turns one image into the embeddings of its tokens."""
        token: Any = self.description.image_token
        tower = self.artifact.programs[ENCODER]
        dtype = specs_of(tower)["pixel_values"].dtype
        seen = [tower.call((), {"pixel_values": one[None].to(dtype)}, simulate) for one in pixel_values]
        features, is_image = (
            torch.cat([one["image_embeddings"] for one in seen]).cpu(),
            ids.cpu() == token,
        )
        if len(features) != (count := int(is_image.sum())):
            raise TrtQuantError(
                f"the prompts have {count} image tokens, and the images make {len(features)}",
                remedy="Give one image for each placeholder.",
            )
        embeddings = features.new_zeros(*ids.shape, features.shape[1]).masked_scatter(
            is_image[..., None], features
        )
        return {"image_embeddings": embeddings, "is_image": is_image}
