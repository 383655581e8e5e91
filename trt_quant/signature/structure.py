"""Flattens and rebuilds nested inputs and outputs, even where their classes are not importable."""

from __future__ import annotations

import collections
import functools
import importlib
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils import _pytree as pytree

from trt_quant.common.quiet import quiet
from trt_quant.common.text import class_name

_TRANSFORMERS_OUTPUT = re.compile(r"(transformers(?:\.models\.\w+)?\.modeling_\w+)\.(\w+)", re.ASCII)
_IMPORTING = threading.Lock()


class Fields(dict[str, Any]):
    """Stands in for an output class. Its values are read by key, as attributes, or by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the output has the fields {list(self)}, but not {name!r}")
        return self[name]

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


@dataclass(frozen=True)
class SavedClass:
    """A pytree class that a file names. It is looked up at each use, so it may be defined after loading."""

    name: str
    context: Any

    def build(self, children: Iterable[Any]) -> Any:
        children = list(children)
        if (kind := self._registered() or transformers_output(self.name)) in pytree.SUPPORTED_NODES:
            return pytree.SUPPORTED_NODES[kind].unflatten_fn(children, self.context)
        match self.context:
            case [list(names), list(absent)] if len(names) == len(children):  # A dataclass.
                return Fields(zip(names, children, strict=True), **dict.fromkeys(absent))
            case list(names) if len(names) == len(children) and all(isinstance(n, str) for n in names):
                return Fields(zip(names, children, strict=True))
        return tuple(children)

    def _registered(self) -> type | None:
        return next(
            (kind for kind in reversed([*pytree.SUPPORTED_NODES]) if class_name(kind) == self.name), None
        )


@functools.cache
def transformers_output(name: str) -> type | None:
    """Import the output class of transformers that has this qualified name; None if there is none.

    A file can't cause any other import by naming a class.
    """
    if not (match := _TRANSFORMERS_OUTPUT.fullmatch(name)):
        return None
    try:
        with _IMPORTING, quiet():
            kind = vars(importlib.import_module(match[1]))[match[2]]
            is_output = issubclass(kind, importlib.import_module("transformers.utils").ModelOutput)
    except Exception:  # Absent, broken, or a release without the class.
        return None
    return kind if is_output else None


pytree.register_pytree_node(
    Fields,
    lambda fields: (list(fields.values()), list(fields)),
    lambda children, names: Fields(zip(names, children, strict=True)),
    flatten_with_keys_fn=lambda fields: (
        [(pytree.MappingKey(k), v) for k, v in fields.items()],
        list(fields),
    ),
)
pytree.register_pytree_node(SavedClass, lambda saved: ([], saved), lambda items, saved: saved.build(items))


def flatten_with_paths(tree: Any, path: pytree.KeyPath = ()) -> list[tuple[pytree.KeyPath, Any]]:
    """Return each leaf with the keys that lead to it, also within classes registered without keys."""
    if (node := pytree.SUPPORTED_NODES.get(pytree._get_node_type(tree))) is None:
        return [(path, tree)]
    children, _ = flatten_with_keys(node, tree)
    return [leaf for key, child in children for leaf in flatten_with_paths(child, (*path, key))]


def flatten_with_keys(node: pytree.NodeDef, value: Any) -> tuple[list[tuple[Any, Any]], Any]:
    if node.flatten_with_keys_fn is not None:
        return node.flatten_with_keys_fn(value)
    children, context = node.flatten_fn(value)
    is_named = isinstance(value, Mapping) and context == list(value)
    keys: Iterable[Any] = (
        map(pytree.MappingKey, context) if is_named else map(pytree.SequenceKey, range(len(children)))
    )
    return list(zip(keys, children, strict=True)), context


def leaves_of(value: Any, structure: pytree.TreeSpec) -> Iterator[Any]:
    """Yield the leaves of a value that must have this structure, or raise `ValueError`.

    Unlike ``TreeSpec.flatten_up_to``, it matches a class by its name and fields.
    """
    if structure.is_leaf():
        yield value
        return
    children = _children(value, structure.type, structure.context)
    if children is None:
        raise ValueError(f"expected {_describe(structure)}, but got a {type(value).__name__} that is not one")
    if len(children) != structure.num_children:
        raise ValueError(f"expected {structure.num_children} items, but got {len(children)}")
    for child, nested in zip(children, structure.children(), strict=True):
        yield from leaves_of(child, nested)


def _children(value: Any, kind: Any, context: Any) -> list[Any] | None:
    if kind in (tuple, list):
        return list(value) if isinstance(value, tuple | list) else None
    if kind in pytree.STANDARD_DICT_TYPES:
        keys = context[1] if kind is collections.defaultdict else context
        return [value[key] for key in keys] if isinstance(value, Mapping) and {*value} == {*keys} else None
    if kind is collections.namedtuple:
        return list(value) if getattr(value, "_fields", None) == context._fields else None
    name, context = (context.name, context.context) if kind is SavedClass else (class_name(kind), context)
    if class_name(type(value)) != name or type(value) not in pytree.SUPPORTED_NODES:
        return None
    children, found = pytree.SUPPORTED_NODES[type(value)].flatten_fn(value)
    return list(children) if found == context else None


def _describe(structure: pytree.TreeSpec) -> str:
    kind, context = structure.type, structure.context
    if kind is collections.namedtuple:
        return f"a namedtuple of {context._fields}"
    name, context = (context.name, context.context) if kind is SavedClass else (kind.__name__, context)
    return f"a {name}" + (f" of {context}" if context else "")
