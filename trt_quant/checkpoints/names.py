"""Maps the names in a checkpoint to the model's, which transformers 5 changed for many architectures."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn


def library_of(model: nn.Module) -> str | None:
    """Return the library whose checkpoints can hold this model. A wrapper's class has none."""
    bases = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(model).__mro__}
    known = {("transformers", "PreTrainedModel"), ("diffusers", "ModelMixin")}
    return next((library for library, _ in bases & known), None)


class Names:
    """Looks up a checkpoint's keys in the model. Create it before any weight is loaded or replaced."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._tensors = model.state_dict()
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._unsaved = {name for name, _ in model.named_buffers()} - set(self._tensors)

    def tensor(self, key: str) -> str | None:
        """Return the name of the parameter or buffer that a key fills, alone or together with other keys."""
        return name if (name := self._model_key(key)) in self._tensors else None

    def is_converted(self, key: str) -> bool:
        """Whether the model's library merges, splits or reorders this tensor as it loads."""
        return False

    def converted(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Merge or split stored tensors for which `tensor` gives one name, and yield the results by name."""
        yield from tensors.items()

    def module(self, key: str) -> str | None:
        """Return the path of the module that a key belongs to, whatever the key's last part is."""
        return path if (path := self._model_key(key).rpartition(".")[0]) in self._modules else None

    def may_be_missing(self, name: str) -> bool:
        return False

    def may_be_unused(self, key: str) -> bool:
        """Whether this is something that older versions saved, or a part that the model is known to skip."""
        return key in self._unsaved

    def _model_key(self, key: str) -> str:
        return key


class TransformersNames(Names):
    """With `verbatim`, a key that is one of the model's own names is neither renamed nor converted."""

    def __init__(self, model: Any, *, verbatim: bool = False) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        super().__init__(model)
        self._verbatim = verbatim
        transforms = get_model_conversion_mapping(model)
        self._converters = [item for item in transforms if isinstance(item, WeightConverter)]
        self._renamings = [item for item in transforms if not isinstance(item, WeightConverter)]

    def tensor(self, key: str) -> str | None:
        return self._lookup(key)[0]

    def is_converted(self, key: str) -> bool:
        return self._lookup(key)[1] is not None

    def module(self, key: str) -> str | None:
        prefix = key.rpartition(".")[0]
        if self._verbatim and prefix in self._modules:
            return prefix
        weight = f"{prefix}.weight" if prefix else "weight"
        if self.is_converted(weight):
            return None
        base = f"{self._model.base_model_prefix}."
        for name in (self.tensor(weight), self._renamed(weight, [])[0], weight):
            for candidate in (name, name.removeprefix(base), base + name) if name else ():
                if (path := candidate.rpartition(".")[0]) in self._modules:
                    return path
        return None

    def converted(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        from transformers.core_model_loading import dot_natural_key

        name, pattern = self._lookup(next(iter(tensors)))
        converter = copy.deepcopy(next(item for item in self._converters if pattern in item.source_patterns))
        for key in sorted(tensors, key=dot_natural_key):
            converter.add_tensor(name, key, self._lookup(key)[1], tensors[key])
        for made, value in converter.convert(name, model=self._model, config=self._model.config).items():
            yield made, value[0] if isinstance(value, list) else value

    def split_weights(self) -> list[str]:
        """Return the patterns of the weights that older checkpoints have fused, and the model has apart."""
        sources = (one.source_patterns for one in self._converters if len(one.target_patterns) > 1)
        return [source for group in sources for source in group if source.endswith(".weight")]

    def may_be_missing(self, name: str) -> bool:
        patterns = [*(self._model._keys_to_ignore_on_load_missing or ()), r"\.num_batches_tracked$"]
        return any(re.search(pattern, name) for pattern in patterns)

    def may_be_unused(self, key: str) -> bool:
        patterns = [*(self._model._keys_to_ignore_on_load_unexpected or ()), r"rotary_emb\.inv_freq$"]
        patterns += [r"\.position_ids$", r"\.masked_bias$", r"\.num_batches_tracked$"]
        variants = key, self._renamed(key, [])[0]
        is_computed = f"{self.module(key)}.{key.rpartition('.')[2]}" in self._unsaved
        return is_computed or any(re.search(pattern, name) for pattern in patterns for name in variants)

    def _lookup(self, key: str) -> tuple[str | None, str | None]:
        if self._verbatim and key in self._tensors:
            return key, None
        name, pattern = self._renamed(key, self._converters)
        if name in self._tensors:
            return name, pattern
        base = f"{self._model.base_model_prefix}."
        return next(
            (name for name in (key, key.removeprefix(base), base + key) if name in self._tensors), None
        ), None

    def _renamed(self, key: str, converters: list[Any]) -> tuple[str, str | None]:
        from transformers.core_model_loading import rename_source_key

        return rename_source_key(
            key, self._renamings, converters, self._model.base_model_prefix, self._tensors
        )


def former_names(model: Any, paths: Iterable[str]) -> dict[str, str]:
    """Return the names that older transformers had for these modules, each with the present one."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [one for one in get_model_conversion_mapping(model) if isinstance(one, WeightRenaming)]
    undoings = [one.reverse_transform() for one in reversed(renamings)]
    found = {}
    for path in paths:
        # Releases in between had some of the renamings, but not all.
        keys = {present := f"{path}.weight"}
        for undoing in undoings:
            keys |= {undoing.rename_source_key(key)[0] for key in keys}
        for key in sorted(keys - {present}):
            if rename_source_key(key, renamings, [])[0] == present:
                found[key.rpartition(".")[0]] = path
    return found
