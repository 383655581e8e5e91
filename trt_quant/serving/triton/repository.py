"""Writes a Triton model: a bare plan for its TensorRT backend, or any other file for its Python backend."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trt_quant.common.files import as_path, replacing
from trt_quant.common.text import command_line
from trt_quant.errors import TrtQuantError
from trt_quant.saving.archive import ArchiveReader, open_archive
from trt_quant.saving.manifest import EngineEntry, Manifest, TensorEntry
from trt_quant.serving.batching import Batching, batching_of
from trt_quant.serving.packaging import Package, PackageOptions, make_folder

TYPES = {
    "float64": "TYPE_FP64",
    "float32": "TYPE_FP32",
    "float16": "TYPE_FP16",
    "bfloat16": "TYPE_BF16",
    "int64": "TYPE_INT64",
    "int32": "TYPE_INT32",
    "int16": "TYPE_INT16",
    "int8": "TYPE_INT8",
    "uint8": "TYPE_UINT8",
    "bool": "TYPE_BOOL",
}

FILE = "model.trtq"
GENERATION_INPUTS = {
    "text_input": "TYPE_STRING",
    "max_tokens": "TYPE_INT32",
    "temperature": "TYPE_FP32",
    "top_p": "TYPE_FP32",
    "top_k": "TYPE_INT32",
    "min_p": "TYPE_FP32",
    "presence_penalty": "TYPE_FP32",
    "frequency_penalty": "TYPE_FP32",
    "repetition_penalty": "TYPE_FP32",
    "logit_bias": "TYPE_STRING",
    "ignore_eos": "TYPE_BOOL",
    "stop": "TYPE_STRING",
    "json_schema": "TYPE_STRING",
    "logprobs": "TYPE_BOOL",
    "seed": "TYPE_INT64",
    "chat": "TYPE_BOOL",
    "stream": "TYPE_BOOL",
}
"""All but the first are optional."""

_MODULE = '''"""The entry point for Triton's Python backend. The server's environment needs trt-quant."""

from trt_quant.serving.triton.model import TritonPythonModel  # noqa: F401
'''
_LARGEST = 2**31 - 1


def package(file: str, output: str, options: PackageOptions, simulate: bool = False) -> Package:
    with open_archive(file) as archive:
        manifest = Manifest.read(archive)
        if not simulate and _is_bare_plan(manifest):
            return _package_plan(archive, manifest, output, options)
    return _package_python(file, manifest, output, options, simulate)


def _is_bare_plan(manifest: Manifest) -> bool:
    """Whether the model is one plan of standard TensorRT and nothing else, and updates no cache in place."""
    if manifest.torch_operators or len(manifest.engines) != 1 or manifest.version > 1:
        return False
    (engine,) = manifest.engines
    # A swappable adapter is a constant that the plan takes as inputs, which no client could give.
    takes_constants = {entry.name for entry in engine.inputs} - {entry.name for entry in manifest.inputs}
    is_whole = not takes_constants and manifest.outputs.keys() <= {entry.name for entry in engine.outputs}
    has_dimensions = all(entry.min_shape for entry in (*engine.inputs, *engine.outputs))
    return not engine.toolchain.rtx and is_whole and has_dimensions


def _package_plan(
    archive: ArchiveReader, manifest: Manifest, output: str, options: PackageOptions
) -> Package:
    (engine,) = manifest.engines
    batching = batching_of(engine.inputs, {one.name: one for one in engine.outputs}, manifest.rows_mix_at)
    config = _tensor_config(options, engine.inputs, engine.outputs, batching, platform="tensorrt_plan")
    if options.instances > 1:
        config.instance_group.add(kind="KIND_GPU", count=options.instances)
    exact = manifest.libraries.get("tensorrt")
    built_with = f"TensorRT {exact}" if exact else engine.toolchain.name
    config.parameters["built_with"].string_value = ", ".join([built_with, *engine.toolchain.targets])
    _add_warm_up(config, engine)
    text = _as_text(config)
    archive.check()
    folder = make_folder(output, options.name, "1").parent
    plan_path, config_path = folder / "1" / "model.plan", folder / "config.pbtxt"
    with replacing(config_path) as config_stream, replacing(plan_path) as plan_stream:
        config_stream.write(text)
        config_stream.flush()
        plan_stream.writelines(archive.chunks(engine.plan))
    return _result(options, [config_path, plan_path], config.max_batch_size or 1, batching.unbatched_reason)


def _add_warm_up(config: Any, engine: EngineEntry) -> None:
    """Let Triton run the plan once on zeros, so that a plan that fails is found before any request."""
    has_batch = config.max_batch_size > 0
    sample = config.model_warmup.add(name="zeros", batch_size=1)
    for entry, declared in zip(engine.inputs, config.input, strict=True):
        tensor = sample.inputs[entry.name]
        tensor.data_type, tensor.zero_data = declared.data_type, True
        tensor.dims.extend(entry.opt_shape[has_batch:] or [1])


def _package_python(
    file: str, manifest: Manifest, output: str, options: PackageOptions, simulate: bool
) -> Package:
    if simulate:
        manifest.require_networks(file)
    describe = _for_generation if manifest.is_language_model else _for_tensors
    config, max_batch, reason = describe(file, manifest, options)
    # Triton makes this many on each GPU.
    config.instance_group.add(kind="KIND_CPU" if simulate else "KIND_GPU", count=options.instances)
    config.parameters["simulate"].string_value = "true" if simulate else "false"
    config.parameters["check_plan"].string_value = "true"
    config.parameters["FORCE_CPU_ONLY_INPUT_TENSORS"].string_value = "yes"
    text = _as_text(config)
    with open_archive(file) as archive:
        archive.check()
    folder = make_folder(output, options.name, "1").parent
    paths = folder / "config.pbtxt", folder / "1" / "model.py", folder / "1" / FILE
    with replacing(paths[0]) as config_stream, replacing(paths[1]) as code, replacing(paths[2]) as copy:
        config_stream.write(text)
        code.write(_MODULE.encode())
        with open(as_path(file), "rb") as source:
            shutil.copyfileobj(source, copy)
    return _result(options, paths, max_batch, reason)


def _for_generation(file: str, manifest: Manifest, options: PackageOptions) -> tuple[Any, int, str | None]:
    """The model is decoupled: it batches between steps itself, and may stream its response."""
    import trt_quant
    from trt_quant.api.compiled import artifact_of
    from trt_quant.generation.runner import LanguageModelRunner
    from trt_quant.serving.jobs import check_servable
    from trt_quant.serving.rows import why_rows_take_turns

    runner = LanguageModelRunner(artifact_of(trt_quant.load(file)))
    check_servable(runner)
    if runner.description.needs_images:
        raise TrtQuantError(
            "it takes only prompts with images, and Triton's generation only texts",
            where=file,
            remedy="Use `trt-quant serve`.",
        )
    inputs = [
        {"name": name, "data_type": kind, "dims": [1], "optional": index > 0}
        for index, (name, kind) in enumerate(GENERATION_INPUTS.items())
    ]
    outputs = [
        {"name": name, "data_type": "TYPE_STRING", "dims": [1]} for name in ("text_output", "finish_reason")
    ]
    outputs.append({"name": "token_logprobs", "data_type": "TYPE_FP32", "dims": [-1]})
    config = _new_config(options, backend="python", input=inputs, output=outputs)
    config.model_transaction_policy.decoupled = True
    max_batch = options.batch_within(runner.max_batch)
    config.parameters["max_rows"].string_value = str(max_batch)
    config.parameters["max_queue"].string_value = "256"
    return config, max_batch, why_rows_take_turns(runner)


def _for_tensors(file: str, manifest: Manifest, options: PackageOptions) -> tuple[Any, int, str | None]:
    import trt_quant
    from trt_quant.api.compiled import artifact_of
    from trt_quant.serving.triton.tensors import input_specs, output_names, trial_outputs

    program = artifact_of(trt_quant.load(file)).main
    taken = {spec.name for spec in input_specs(program)}
    inputs = [entry for entry in manifest.inputs if entry.name in taken]
    known = {name: manifest.outputs.get(name) for name in output_names(program)}
    if not all(known.values()):
        for name, found in trial_outputs(program).items():
            least, most = (0,) * found.dim(), (_LARGEST,) * found.dim()
            dtype = str(found.dtype).removeprefix("torch.")
            known[name] = known[name] or TensorEntry(least, least, most, name, dtype, (None,) * found.dim())
    batching = batching_of(inputs, manifest.outputs, manifest.rows_mix_at, manifest.has_profiles)
    outputs: Any = list(known.values())
    config = _tensor_config(options, inputs, outputs, batching, backend="python")
    return config, config.max_batch_size or 1, batching.unbatched_reason


def _new_config(options: PackageOptions, **fields: Any) -> Any:
    try:
        from tritonclient.grpc.model_config_pb2 import ModelConfig
    except (ImportError, RuntimeError) as error:
        raise TrtQuantError(
            "writing its config needs Triton's schema", remedy="Run: pip install 'trt-quant[triton]'"
        ) from error
    return ModelConfig(name=options.name, **fields)


def _tensor_config(
    options: PackageOptions,
    inputs: Sequence[TensorEntry],
    outputs: Sequence[TensorEntry],
    batching: Batching,
    **fields: Any,
) -> Any:
    """Return the config of a model from tensors to tensors."""
    max_batch = options.batch_within(batching.largest or 1)
    has_batch = batching.largest > 0
    sides = {"input": inputs, "output": outputs}
    described = {side: [_tensor(entry, has_batch) for entry in entries] for side, entries in sides.items()}
    config = _new_config(options, max_batch_size=max_batch if has_batch else 0, **described, **fields)
    if batching.unbatched_reason is None:
        config.dynamic_batching.max_queue_delay_microseconds = options.max_delay_ms * 1000
    # The schema has no field for the ranges, but clients can read parameters.
    for entry in inputs:
        config.parameters[f"shape_range.{entry.name}"].string_value = entry.describe_shape()
    return config


def _as_text(config: Any) -> bytes:
    from google.protobuf import text_format

    text = text_format.MessageToString(config, use_short_repeated_primitives=True)
    if text_format.Parse(text, type(config)()) != config:
        raise TrtQuantError("its config does not read back as written", remedy="Upgrade protobuf.")
    return str(text).encode()


def _result(options: PackageOptions, paths: Sequence[Path], max_batch: int, reason: str | None) -> Package:
    """The first path is the model's ``config.pbtxt``."""
    command = command_line("tritonserver", f"--model-repository={paths[0].parents[1]}")
    return Package(options.name, list(map(str, paths)), max_batch, reason, command)


def _tensor(entry: TensorEntry, has_batch: bool) -> dict[str, Any]:
    if entry.dtype not in TYPES:
        raise TrtQuantError(
            f"Triton has no {entry.dtype} tensors, such as {entry.name!r}",
            remedy="Change it in the model, or package it for TorchServe.",
        )
    sizes = [low if low == high else -1 for low, high in zip(entry.min_shape, entry.max_shape, strict=True)]
    dimensions = sizes[has_batch:]
    # Triton wants a dimension besides the batch, and takes it away again for the model.
    shape = {"dims": dimensions} if dimensions else {"dims": [1], "reshape": {"shape": []}}
    # It does so only after a batch dimension.
    return {"name": entry.name, "data_type": TYPES[entry.dtype], **(shape if sizes else {"dims": [1]})}
