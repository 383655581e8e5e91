"""Loads a ``.pt2`` file, closing the known ways in which ``torch.export.load`` runs a file's code."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import os
import pickle
import re
import zipfile
from collections.abc import Iterator
from typing import Any

from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2

from trt_quant.common.context import EXCLUSIVE
from trt_quant.common.files import JSON_LIMIT
from trt_quant.errors import TrtQuantError
from trt_quant.signature.structure import transformers_output

# A graph names its operators, which exist only once their libraries are imported.
_LIBRARIES = (
    "torch.ao.quantization.fx._decomposed",
    "torchao.quantization",
    "torchao.prototype.mx_formats",
    "modelopt.torch.quantization",
    "torchvision",
    "trt_quant.formats.ops",
)
_CODE_PARTS = re.compile(r"aotinductor|opaque_obj|custom_obj")
_OUTPUT_CLASS = re.compile(r"transformers\.[\w.]+")
# SymPy evaluates a size as Python. With no attributes, subscripts or other strings, it can only do sums.
_SYMBOL = re.compile(r"Symbol\('[a-z]+\d+'|Float\('-?[\d.e+-]+'")
_SIZE = re.compile(
    r"(?:(?:[A-Z][A-Za-z_0-9]*\(|[a-z]+=|(?:True|False|oo|int_oo|floor|ceiling|\d+)\b|[-+*/(), ]))*+"
)
_FORCE_SAFE, _FORCE_UNSAFE = "TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
_EXPORT_AGAIN = "Pass a file that torch.export.save wrote, with this release of torch or a recent one."


def load_program(path: str, allow_pickle: bool) -> ExportedProgram:
    location = os.path.expanduser(path)
    if not os.path.isfile(location):
        raise TrtQuantError("no such file", where=path, remedy=_EXPORT_AGAIN)
    try:
        graphs = _read_graphs(location, allow_pickle)
        _import_libraries()
        for name in {name for graph in graphs for name in _OUTPUT_CLASS.findall(graph)}:
            transformers_output(name)
        with EXCLUSIVE, contextlib.nullcontext() if allow_pickle else _tensors_only():
            # torch.export.load would hide the cause of a failure, and try an older format that is all pickle.
            programs = load_pt2(location).exported_programs
    except pickle.UnpicklingError as error:
        raise TrtQuantError(
            "it holds pickled objects or other content that can run code",
            where=path,
            remedy="If you trust the file, pass --allow-pickle.",
        ) from error
    except Exception as error:
        while error.__cause__ is not None and isinstance(error.__cause__, Exception):
            error = error.__cause__
        detail = " ".join(str(error).split())[:300]
        raise TrtQuantError(f"it can't be loaded ({detail})", where=path, remedy=_EXPORT_AGAIN) from error
    if len(programs) != 1:
        raise TrtQuantError(
            f"it holds {len(programs)} exported programs, not one", where=path, remedy=_EXPORT_AGAIN
        )
    (program,) = programs.values()
    # Python source from the file, which nothing here needs.
    program._guards_code.clear()
    return program


def _read_graphs(location: str, allow_pickle: bool) -> list[str]:
    with zipfile.ZipFile(location) as archive:
        graphs = []
        for entry in archive.infolist():
            inner = entry.filename.lower().partition("/")[2]
            if _CODE_PARTS.search(inner) and not allow_pickle:
                raise pickle.UnpicklingError(entry.filename)
            if inner.startswith("models/") and not entry.is_dir():
                if entry.file_size > JSON_LIMIT:
                    raise ValueError(f"its graph is larger than the limit of {JSON_LIMIT >> 20} MiB")
                graphs.append(archive.read(entry).decode())
    for graph in () if allow_pickle else graphs:
        json.loads(graph, object_pairs_hook=_check_sizes)
    return graphs


def _check_sizes(pairs: list[tuple[str, Any]]) -> None:
    for key, value in pairs:
        if key == "expr_str" and not _SIZE.fullmatch(_SYMBOL.sub("(", value)):
            raise pickle.UnpicklingError(value)


def _import_libraries() -> None:
    for module in _LIBRARIES:
        if importlib.util.find_spec(module.partition(".")[0]):
            # A broken library matters only if the graph needs it, and then loading says so.
            with contextlib.suppress(Exception):
                importlib.import_module(module)


@contextlib.contextmanager
def _tensors_only() -> Iterator[None]:
    """Force ``weights_only=True`` on ``torch.load``, although the loader passes False."""
    before = {name: os.environ.pop(name, None) for name in (_FORCE_SAFE, _FORCE_UNSAFE)}
    os.environ[_FORCE_SAFE] = "1"
    try:
        yield
    finally:
        del os.environ[_FORCE_SAFE]
        os.environ.update({name: value for name, value in before.items() if value is not None})
