"""Reads the modules that a sentence-transformers checkpoint lists in ``modules.json``."""

from __future__ import annotations

import dataclasses
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from torch import nn

from trt_quant.checkpoints.config import Settings
from trt_quant.checkpoints.folder import MODULES, SENTENCE_OPTIONS, SENTENCE_SETTINGS, file_in
from trt_quant.checkpoints.pooling import POOLINGS, Dense, Normalize, SentenceHead, Truncate
from trt_quant.checkpoints.preprocessors import find_tokenizer, source_folder
from trt_quant.checkpoints.sentence_settings import SentenceSettings, read_settings
from trt_quant.checkpoints.sentence_tokens import SentenceTokenizer
from trt_quant.checkpoints.shards import Shards

# Before version 5.4 each mode had a switch. Their results are joined in this order.
_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}
_VECTOR = "sentence_embedding"
_KEYS = {
    *("embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt", *_SWITCHES),
    *("in_features", "out_features", "bias", "activation_function", "use_residual", "dropout"),
    *("module_input_name", "module_output_name"),
}
_LONGEST_PROMPT = 2**20


class SentenceModules:
    """The modules after the transformer. It is true if they turn its tokens into one vector, as we can."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries = Settings.read_list_if_present(folder, MODULES)[1:]
        self._kinds = [entry.get("type", str).rpartition(".")[2] for entry in self._entries]
        self.notes: list[str] = []
        if self._kinds and not self:
            self.notes.append(
                f"its {MODULES} lists {', '.join(self._kinds)}, which are left out: only Pooling, followed "
                "by Dense and Normalize, can be read. The model returns what comes before them"
            )

    def __bool__(self) -> bool:
        return self._kinds[:1] == ["Pooling"] and set(self._kinds[1:]) <= {"Dense", "Normalize", "Dropout"}

    def attach_to(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Give the model the modules that we compute, and note that saving it must copy them all."""
        if (self._folder / MODULES).exists():
            vars(model)["_has_sentence_modules"] = True
        if self:
            head = self._read_head(dtype)
            if not self._config(self._entries[0]).get("include_prompt", bool, True):
                head.skipped = self._skipped_tokens(model)
            head.attach_to(model)

    def _skipped_tokens(self, model: Any) -> int:
        count = 0
        if (tokenizer := find_tokenizer(model)) is not None:
            settings = read_settings(self._folder, model.config, tokenizer)
            count = SentenceTokenizer(tokenizer, settings, _LONGEST_PROMPT).prompt_length()
        self.notes.append(
            f"its pooling skips a prompt's tokens. {_VECTOR} skips the first {count}, so start each text "
            f"with the default prompt, {settings.prompt!r}"
            if count
            else f"its pooling skips a prompt's tokens, but {_VECTOR} pools all that are unmasked"
        )
        return count

    def _read_head(self, dtype: torch.dtype) -> SentenceHead:
        pooling = self._config(self._entries[0])
        for entry in self._entries:
            config = Settings.read_if_present(self._folder, _config_name(entry))
            if config and (
                unknown := [key for key, one in config.values.items() if one and key not in _KEYS]
            ):
                self.notes.append(f"{_VECTOR} does not apply {', '.join(unknown)} of {_config_name(entry)}")
        steps = [
            self._normalize(entry) if kind == "Normalize" else _dense(self._config(entry), dtype)
            for entry, kind in zip(self._entries[1:], self._kinds[1:], strict=True)
            if kind != "Dropout"
        ]
        options = Settings.read_if_present(self._folder, SENTENCE_OPTIONS)
        if options and options.values.get("truncate_dim") is not None:
            steps.append(Truncate(options.size("truncate_dim")))
        return SentenceHead(_modes(pooling), steps)

    def _normalize(self, entry: Settings) -> nn.Module:
        # Older versions save no config for it.
        if config := Settings.read_if_present(self._folder, _config_name(entry)):
            _check_plain(config)
        return Normalize()

    def files(self) -> list[Path]:
        """Return the list, the settings and the modules' files, apart from those of the transformer."""
        files = [path for name in (MODULES, *SENTENCE_SETTINGS) for path in self._folder.glob(name)]
        for entry in self._entries:
            own = self._folder / PureWindowsPath(entry.get("path", str)).as_posix()
            found = [path for path in own.rglob("*") if path.is_file()] if own != self._folder else []
            names = (path.relative_to(self._folder).as_posix() for path in found)
            files += [file_in(self._folder, name, named_by=entry.file) for name in names]
        return files

    def _config(self, entry: Settings) -> Settings:
        file_in(self._folder, _config_name(entry), named_by=entry.file)
        return Settings.read(self._folder, _config_name(entry))


def settings_of(model: Any, tokenizer: Any) -> SentenceSettings | None:
    """Return what a server needs to match ``encode``, or None if the model has no pooling of ours."""
    head, folder = getattr(model, "sentence_head", None), source_folder(model)
    if head is None or folder is None or tokenizer is None or not (folder / MODULES).exists():
        return None
    settings = read_settings(folder, model.config, tokenizer)
    return dataclasses.replace(settings, skipped_tokens=head.skipped, normalizes=head.normalizes)


def was_read_with_modules(model: nn.Module) -> bool:
    # Pickles of earlier releases have only the head.
    return "_has_sentence_modules" in vars(model) or hasattr(model, "sentence_head")


def _config_name(entry: Settings) -> str:
    return f"{PureWindowsPath(entry.get('path', str)).as_posix()}/config.json"


def _check_plain(config: Settings) -> None:
    """Refuse a module that does more than turn the pooled vector into the next one."""
    usuals = {"use_residual": False, "module_input_name": _VECTOR, "module_output_name": _VECTOR}
    for key, usual in usuals.items():
        if config.get(key, type(usual), usual) != usual:
            raise config.error(key, "can't be read", "Compile the SentenceTransformer itself.")


def _modes(pooling: Settings) -> list[str]:
    named = pooling.values.get("pooling_mode")
    if named is None:
        return [mode for key, mode in _SWITCHES.items() if pooling.get(key, bool, False)] or ["mean"]
    modes = [named] if isinstance(named, str) else pooling.strings("pooling_mode")
    if not modes or not POOLINGS.keys() >= set(modes):
        raise pooling.error("pooling_mode", f"is {named!r}", f"Choose among {', '.join(POOLINGS)}.")
    return modes


def _dense(config: Settings, dtype: torch.dtype) -> nn.Module:
    activation = config.get("activation_function", str, "torch.nn.Tanh")
    if not activation.startswith("torch.") or activation.rpartition(".")[2] not in _ACTIVATIONS:
        raise config.error(
            "activation_function", f"is {activation!r}", f"Use one of {', '.join(_ACTIVATIONS)}."
        )
    _check_plain(config)
    outputs, inputs = config.size("out_features"), config.size("in_features")
    with Shards(config.file.parent) as shards:

        def take(key: str, *shape: int) -> torch.Tensor:
            if getattr(shards.entries.get(key), "shape", None) != shape:
                raise shards.error(key, f"is missing, or lacks the shape {list(shape)} of its config")
            return shards.take(key).to(dtype)

        bias = take("linear.bias", outputs) if config.get("bias", bool, True) else None
        return Dense(
            take("linear.weight", outputs, inputs), bias, _ACTIVATIONS[activation.rpartition(".")[2]]()
        )
