"""The quantizer's settings, and which of them hold for a node."""

from __future__ import annotations

import dataclasses
import fnmatch
import numbers
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import fx

from trt_quant.common.quiet import warn
from trt_quant.common.text import class_name, did_you_mean
from trt_quant.errors import TrtQuantError
from trt_quant.ir.graph import clean_path, module_path

FLOAT = "float"

_CHOICES = {
    "format": ("int8", "fp8", FLOAT),
    "calibration": ("minmax", "percentile", "histogram"),
    "attention": (None, True, False),
}


@dataclass(frozen=True)
class Settings:
    format: str
    calibration: str
    percentile: float
    attention: bool | None


SETTINGS = tuple(field.name for field in dataclasses.fields(Settings))


class Config:
    def __init__(self, everywhere: Mapping[str, Any], modules: Any, module_types: Any) -> None:
        self._everywhere = Settings(**_read_rule(everywhere, None))
        self._by_name = _read_rules(modules, "modules", (str,))
        self._by_type = _read_rules(module_types, "module_types", (str, type))

    def settings_for(self, node: fx.Node, base: Settings | None = None) -> Settings:
        """Return the settings that apply to a node.

        A rule by name overrides one by type, an inner module an outer one, and a later rule an earlier one.
        """
        stack = _modules_around(node)
        rules = [rule for _, cls in stack for key, rule in self._by_type.items() if _is_type(cls, key)]
        rules += [rule for path, _ in stack for key, rule in self._by_name.items() if _is_named(path, key)]
        changes = {name: value for rule in rules for name, value in rule.items()}
        return dataclasses.replace(base or self._everywhere, **changes)

    def insists_on(self, node: fx.Node) -> bool:
        """Whether the user gave this very layer a format."""
        return "format" in self._by_name.get(module_path(node), ())

    def check_rules_apply(self, graph: fx.Graph) -> None:
        modules = {module for node in graph.nodes for module in _modules_around(node)}
        paths = sorted({path for path, _ in modules})
        for name in self._by_name:
            if not any(_is_named(path, name) for path in paths):
                raise TrtQuantError(
                    f"the graph has no module {name!r}",
                    where="modules",
                    remedy=did_you_mean(name, paths)
                    or "Use a name from named_modules(), or a pattern with *.",
                )
        # One list of types may serve several models.
        for key in self._by_type:
            if not any(_is_type(cls, key) for _, cls in modules):
                warn(
                    f"module_types: the graph has no {getattr(key, '__name__', key)}, so its rule is unused."
                )


def check_keys(given: Collection[Any], known: Collection[str], where: str | None) -> None:
    for key in given:
        if key not in known:
            remedy = did_you_mean(str(key), known) or f"Choose among {', '.join(known)}."
            raise TrtQuantError(f"{key!r} is no setting", where=where, remedy=remedy)


def _read_rules(rules: Any, argument: str, key_types: tuple[type, ...]) -> dict[Any, dict[str, Any]]:
    rules = {} if rules is None else rules
    if not isinstance(rules, Mapping) or not all(isinstance(key, key_types) for key in rules):
        keys = "a class or its name" if type in key_types else "a module's name"
        raise TrtQuantError(
            f"it is {rules!r:.60}", where=argument, remedy=f"Pass a dict from {keys} to a format or settings."
        )
    return {key: _read_rule(rule, f"{argument}[{key!r}]") for key, rule in rules.items()}


def _read_rule(rule: Any, where: str | None) -> dict[str, Any]:
    given = rule if isinstance(rule, Mapping) else {"format": rule}
    check_keys(given, SETTINGS, where)
    read = {name: value.strip().lower() if isinstance(value, str) else value for name, value in given.items()}
    if read.get("format", FLOAT) is None:
        read["format"] = FLOAT
    for name, value in read.items():
        if name in _CHOICES and value not in _CHOICES[name]:
            remedy = f"Choose among {', '.join(map(repr, _CHOICES[name]))}."
            raise TrtQuantError(f"{name} is {given[name]!r:.60}", where=where, remedy=remedy)
        if name == "percentile" and not (isinstance(value, numbers.Real) and 50 <= float(value) <= 100):
            remedy = "Pass a number from 50 to 100, such as 99.99."
            raise TrtQuantError(f"percentile is {value!r:.60}", where=where, remedy=remedy)
    return read


def _modules_around(node: fx.Node) -> list[tuple[str, str]]:
    """Return the path and qualified class name of each module around the node, outermost first."""
    return [(clean_path(path), str(cls)) for path, cls in (node.meta.get("nn_module_stack") or {}).values()]


def _is_named(path: str, pattern: str) -> bool:
    return path == pattern or fnmatch.fnmatchcase(path, pattern)


def _is_type(qualified: str, key: str | type) -> bool:
    """Whether the class with this qualified name matches `key`.

    A graph keeps only class names, so base classes count only where the class is still importable.
    """
    home, _, name = qualified.rpartition(".")
    found = getattr(sys.modules.get(home), "__dict__", {}).get(name)
    names = {qualified, *map(class_name, getattr(found, "__mro__", ()))}
    if isinstance(key, type):
        return class_name(key) in names
    key = key.removeprefix("torch.").removeprefix("nn.")
    return any(f".{name}".endswith(f".{key}") for name in names)
