"""Finds a model's processor for prompts with images, stores its own files, and loads it from them."""

from __future__ import annotations

import contextlib
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import transformers

from trt_quant.checkpoints.preprocessors import load_processor
from trt_quant.common.installed import require_packages
from trt_quant.common.quiet import quiet
from trt_quant.data.image_prompts import is_whole
from trt_quant.errors import ExportError, TrtQuantError
from trt_quant.runtime.artifact import Artifact
from trt_quant.upstream.transformers_patches import without_the_hub

_PREFIX = "processor/"
_SETTINGS = "processor_config.json"
_FILE = re.compile(r"(additional_chat_templates/)?\w[\w.-]*\.(json|jinja|txt|model)")


def candidates_for(model: Any, given: Any) -> list[Any]:
    """Return the processors to try. An image processor alone will do if all images make as many tokens."""
    if given is not None:
        if not is_whole(given) and not isinstance(given, transformers.ImageProcessingMixin):
            raise TrtQuantError(
                f"`processor` is a {type(given).__name__}", remedy="Pass what AutoProcessor loads."
            )
        return [given]
    found = []
    for auto_class in ("AutoProcessor", "AutoImageProcessor"):
        with contextlib.suppress(TrtQuantError), quiet():
            found.append(load_processor(model, auto_class))
    return [one for one in found if is_whole(one) or isinstance(one, transformers.ImageProcessingMixin)]


def pack_whole(processor: Any) -> dict[str, bytes]:
    if getattr(transformers, type(processor).__name__, None) is not type(processor):
        raise ExportError("its processor's class is not one of transformers' own, and a file holds no code")
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        files = {path.relative_to(folder).as_posix(): path for path in sorted(Path(folder).rglob("*"))}
        return {_PREFIX + name: path.read_bytes() for name, path in files.items() if _FILE.fullmatch(name)}


def unpack_whole(attachments: Any) -> Any:
    files = {name.removeprefix(_PREFIX): one for name, one in attachments.items() if name.startswith(_PREFIX)}
    if not files:
        return None
    kind = getattr(transformers, json.loads(files[_SETTINGS])["processor_class"])
    if not issubclass(kind, transformers.ProcessorMixin) or not all(map(_FILE.fullmatch, files)):
        raise ValueError(kind)
    with tempfile.TemporaryDirectory() as folder, without_the_hub(), quiet():
        for name, content in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        return kind.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def processor_in(artifact: Artifact) -> Any:
    """Return the whole processor, or None if the file has none."""
    if _PREFIX + _SETTINGS in artifact.attachments:
        require_packages("PIL", task="this model's processor, which has its chat template,", extra="media")
    try:
        return unpack_whole(artifact.attachments)
    except Exception as error:  # Each processor has its own errors.
        raise artifact.damaged(_PREFIX + _SETTINGS) from error
