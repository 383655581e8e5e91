"""``trt-quant inspect``. Nothing here imports torch."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from trt_quant.cli import options
from trt_quant.cli.output import show
from trt_quant.common.files import would_replace
from trt_quant.common.text import abridged, command_line, format_bytes
from trt_quant.errors import TrtQuantError
from trt_quant.report.text import table
from trt_quant.saving.archive import open_archive
from trt_quant.saving.manifest import Manifest, TensorEntry

_CACHE = re.compile(r"(cache|past|cross)_(keys|values|states)")
_CHECKED_UNASKED_BYTES = 200 * 10**6


def inspect(
    file: options.File,
    checksums: Annotated[
        bool | None,
        Option(
            "--checksums/--no-checksums",
            help="Read the whole file and check it. The default is to do so up to 200 MB.",
            show_default=False,
        ),
    ] = None,
    html: Annotated[
        str | None, Option(metavar="FILE", help="Also write the report as a page with plots.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Show a saved engine's report, inputs, outputs and versions."""
    if html is not None and would_replace(html, file):
        raise TrtQuantError(
            "the page would replace the engine", where=html, remedy="Give --html another name."
        )
    show_file(file, checksums=checksums, details=True, as_json=as_json, html=html)


def show_file(
    file: str, *, checksums: bool | None, details: bool, as_json: bool, html: str | None = None
) -> None:
    with open_archive(file) as archive:
        manifest = Manifest.read(archive)
        if is_checked := archive.file_bytes <= _CHECKED_UNASKED_BYTES if checksums is None else checksums:
            archive.check()
        data = {
            "file": file,
            "bytes": archive.file_bytes,
            "checksums_verified": is_checked,
            **_as_data(manifest),
        }
        notes = [
            f"{file}: {format_bytes(archive.file_bytes)}",
            f"format {manifest.version}",
            f"{'with' if manifest.can_simulate else 'without'} the simulator's network",
        ]
        if is_checked or checksums is None:
            notes.append("checksums match" if is_checked else "checksums not read (see --checksums)")
        if details:
            versions = ", ".join(f"{name} {version}" for name, version in manifest.libraries.items())
            tensors = table(("", "Name", "Type", "Shape"), _tensor_rows(manifest))
            shown = [
                manifest.report.details(),
                "",
                tensors,
                "",
                f"Compiled with {versions}",
                "; ".join(notes),
            ]
        else:
            more = f"For every layer and kernel: {command_line('trt-quant', 'inspect', file)}"
            shown = [manifest.report.__rich__(), "", *_describe_inputs(manifest), f"Wrote {notes[0]}", more]
    if html is not None:
        manifest.report.save_html(html)
    show(data, *shown, as_json=as_json)


def _describe_inputs(manifest: Manifest) -> Iterator[str]:
    cache = [entry for entry in manifest.inputs if manifest.is_language_model and _CACHE.match(entry.name)]
    if cache:
        (rows, _, slots, _), size = cache[0].max_shape, format_bytes(sum(map(_most_bytes, cache)))
        tokens = manifest.max_length or slots
        label = "Cache and states" if any("states" in one.name for one in cache) else "KV cache"
        yield f"{label}: {size} for {rows} sequence{'s' * (rows > 1)} of {tokens} tokens"
    elif manifest.inputs:
        inputs = [f"{one.name} {one.dtype} {one.describe_shape()}" for one in manifest.inputs]
        yield f"Inputs: {abridged(inputs, 2)}"


def _most_bytes(entry: TensorEntry) -> int:
    bits = int(re.findall(r"\d+", entry.dtype)[0])
    return math.prod(entry.max_shape) * bits // 8


def _as_data(manifest: Manifest) -> dict[str, Any]:
    return {
        "format": manifest.version,
        "simulator": manifest.can_simulate,
        "libraries": manifest.libraries,
        "inputs": [dataclasses.asdict(entry) for entry in manifest.inputs],
        "outputs": [
            dataclasses.asdict(entry) if entry else {"name": name} for name, entry in manifest.outputs.items()
        ],
        "attachments": manifest.attachments,
        "report": manifest.report.to_dict(),
    }


def _tensor_rows(manifest: Manifest) -> Iterator[tuple[str, str, str, str]]:
    for given in manifest.inputs:
        yield "input", given.name, given.dtype, given.describe_shape()
    for name, entry in manifest.outputs.items():
        yield (
            "output",
            name,
            entry.dtype if entry else "",
            entry.describe_shape() if entry else "from PyTorch",
        )
