"""The released interface. Entries may be added here, but none may change or go."""

import dataclasses
import importlib.util
import inspect
import pkgutil
from importlib import metadata

import pytest
import torch
import typer

import trt_quant
from trt_quant.cli import app

SIGNATURES = {
    "Input": "(shape=None, *, min_shape=None, opt_shape=None, max_shape=None, dtype=torch.float32)",
    "TensorRTQuantizer": "(format='int8', *, calibration='minmax', percentile=99.99, attention=None, "
    "modules=None, module_types=None)",
    "TensorRTQuantizer.from_dict": "(config)",
    "TensorRTQuantizer.annotate": "(self, model)",
    "TensorRTQuantizer.validate": "(self, model)",
    "TrtQuantError": "(cause, *, where=None, remedy=None)",
    "autoquant": "(model, batches=None, min_sqnr_db=None, target=None, *, metric=None, min_score=None, "
    "save_choice=None, choice=None)",
    "compile": "(model, inputs=None, kwarg_inputs=None, dynamic_shapes=None, target=None, "
    "require_native=False, *, arg_inputs=None, **settings)",
    "compile_language_model": "(model, quantize=None, *, max_batch=8, max_length=None, tokenizer=None, "
    "calibration=None, min_sqnr_db=None, target=None, growing_cache=False, processor=None, **settings)",
    "compile_submodule": "(owner, name, run, quantize=None, *, kwarg_inputs=None, simulate=False, "
    "**settings)",
    "detect": "(model)",
    "evaluate": "(model, reference, data, *, simulate=False, metric=None, tokenizer=None, max_batches=None)",
    "from_pretrained": "(folder_or_hub_id, *, dtype=None, revision=None, subfolder=None)",
    "load": "(path)",
    "quantize": "(model, recipe, data=None, *, target=None, metric=None, min_score=None, min_sqnr_db=None, "
    "tokenizer=None)",
    "verify": "(model, compiled, inputs=None, kwarg_inputs=None, *, float_model=None, on_gpu=None)",
    "CompiledModule.forward": "(self, *args, **kwargs)",
    "CompiledModule.simulate": "(self, *args, **kwargs)",
    "CompiledModule.generate": "(self, prompts=None, max_new_tokens=None, *, simulate=False, chat=False, "
    "**options)",
    "CompiledModule.save": "(self, path, simulator=False)",
    "CompiledModule.export": "(self, path)",
    "CompiledModule.to_torch_tensorrt": "(self)",
    "CompiledModule.load_lora": "(self, source, scale=1.0)",
    "CompiledModule.unload_lora": "(self)",
    "CompiledModule.cache_context": "(self, *args, **kwargs)",
    "report:Report.to_dict": "(self)",
    "report:Report.from_dict": "(data)",
    "report:Report.save_html": "(self, path, verification=None, *, quality=None)",
    "report.quality:Quality.rows": "(self)",
    "report.quality:Quality.describe_data": "(self)",
    "report.quality:Quality.to_dict": "(self)",
    "report.quality:Quality.save_html": "(self, path)",
    "report.verification:Verification.to_dict": "(self)",
    "checkpoints:from_pretrained": "(folder_or_hub_id, *, dtype=None, revision=None, subfolder=None)",
    "checkpoints.writing:save_checkpoint": "(model, save_directory, max_shard_size='5GB', **options)",
    "checkpoints:resolve_folder": "(folder_or_hub_id, revision=None)",
    "simulator:run": "(network, inputs)",
    "simulator:Simulation": "(network, known, *, tie_bias=0)",
    "simulator:Simulation.value": "(self, name)",
    "simulator:Simulation.compute": "(self, name)",
    "simulator:Network.to_state": "(self)",
    "simulator.capture:capture": "(network, recorded=None)",
    "dynamo_backend:backend": "(module, example_inputs, *, options=None, mode=None)",
    "serving.handler:Handler.__call__": "(self, requests, context)",
}
CLASSES = [
    "TrtQuantWarning",
    "simulator:Layer",
    "simulator:TensorType",
    "upstream.recording:RecordingContext",
]
COMMANDS = {
    "compile": "source --output -o --target --simulator --quantize --calibration --min-sqnr-db --no-cache "
    "--growing-cache --batch --length --image-size --input --dtype --require-native --quantize-attention "
    "--compare-fp16 --set --revision --allow-pickle --json",
    "inspect": "file --checksums --no-checksums --html --json",
    "verify": "file source --inputs --dtype --revision --allow-pickle --on-gpu --no-on-gpu --json",
    "evaluate": "file source --data --simulate --max-batches --metric --html --dtype --revision --json",
    "generate": "file --prompt --token-ids --audio --image --language --max-new-tokens --chat --simulate "
    "--sample --greedy --temperature --top-k --top-p --seed --repetition-penalty --num-beams --stop --json",
    "export": "file --output -o --json",
    "bench": "file --runs --warmup --inputs --json",
    "package": "file --for --output -o --name --max-batch --max-delay-ms --simulate --instances "
    "--max-response-bytes --torchao --target --batch --length --image-size --input --dtype --json",
    "serve": "file --port --host --simulate --api-key --name --max-queue --max-request-bytes --check-plan "
    "--no-check-plan",
    "doctor": "--full --only --output -o --json",
}
FIELDS = {
    "compiled": "report engines dtype device simulates",
    "report": "sources tensorrt targets layers embeddings fallbacks unused_quantizers engine_count "
    "plan_bytes weight_bytes seconds advice shares kernels cost fp16_cost left_out",
    "layer": "name kind mode reason input_format weight_format weight_bytes multiply_adds weight_sqnr_db "
    "precision input_type softmax_type",
    "fallback": "name operator reason",
    "advice": "name kind share problem change estimated_ms",
    "kernel": "name kind layers input_types weight_types output_types bytes_moved multiply_adds estimated_ms",
    "cost": "launches bytes_moved estimated_ms gpu scratch_bytes",
    "omission": "name kind share detail",
    "verification": "layers others ranking passed failures indirect other_shapes skipped_shapes plans",
    "check": "name kind sqnr_db required_db passed problem",
    "rank": "name kind sqnr_db",
    "quality": "sqnr_db cosine top1_agreement kl perplexity reference_perplexity score reference_score "
    "predictions samples rank_correlation",
    "sample": "sqnr_db cosine top1_agreement kl",
    "engine": "name plan inputs outputs network",
    "tensor": "name dtype min_shape opt_shape max_shape symbols",
    "input": "dtype min_shape opt_shape max_shape",
    "error": "cause where remedy",
}
# What pickles name. `test_9cc2303.py` opens such pickles, and the packages that import from `serving`.
PICKLED = {
    "api.compiled": "CompiledModule",
    "checkpoints.pooling": "Dense Normalize SentenceHead SentenceOutput Truncate _add_embedding",
    "checkpoints.writing": "save_checkpoint",
    "detection.experts.packed": "ExpertInputs ExpertWeights TransposedExpertWeights",
    "detection.experts.routed": "_routed",
    "errors": "MissingFormatError TrtQuantError TrtQuantWarning",
    "formats.activation": "InputQuantizer RuntimeScale",
    "formats.attach": "_new_packed_module _quantize_input _quantize_output",
    "formats.element": "Element",
    "formats.format": "Format",
    "formats.weight": "PackedWeight",
    "generation.calling": "Caller",
    "quantization.menu": "_InputsFirst",
    "quantization.narrowing": "_narrow_inputs _widen_outputs",
    "quantization.pt2e.annotating": "TensorRTQuantizer",
    "quantization.pt2e.config": "Config Settings",
    "quantization.pt2e.observers": "ActivationObserver FakeQuantizer PerChannelFakeQuantizer "
    "PerChannelWeightObserver",
    "report.kernels": "Cost Kernel",
    "report.layer": "Advice Fallback LayerReport Omission",
    "report.quality": "Quality Sample",
    "report.report": "Report",
    "report.verification": "LayerCheck LayerError Verification",
    "runtime.artifact": "Artifact LanguageModel",
    "runtime.engine": "Engine",
    "runtime.program": "Block Program Reference",
    "signature.inputs": "Input",
    "signature.likeness": "Likeness",
    "signature.probe": "Probe",
    "signature.signature": "FixedValue Signature TensorSpec",
    "signature.structure": "Fields SavedClass",
    "simulator.network": "Layer Network TensorType",
    "targets.toolchain": "Toolchain",
}


def find(path):
    module, _, name = path.rpartition(":")
    return pkgutil.resolve_name(f"trt_quant{module and '.'}{module}:{name}")


@pytest.mark.parametrize("path", SIGNATURES)
def test_a_released_call_binds_as_it_did(path):
    released = inspect.signature(eval(f"lambda {SIGNATURES[path][1:-1]}: None", {"torch": torch})).parameters
    today = inspect.signature(find(path)).parameters
    for name, parameter in released.items():
        assert (today[name].kind, today[name].default) == (parameter.kind, parameter.default), name
    positional = [name for name, one in released.items() if one.kind == one.POSITIONAL_OR_KEYWORD]
    assert list(today)[: len(positional)] == positional
    assert all(today[name].default is not inspect.Parameter.empty for name in today.keys() - released.keys())


def test_every_released_name_is_exported():
    assert {path.partition(".")[0] for path in (*SIGNATURES, *CLASSES) if ":" not in path} <= {
        *trt_quant.__all__
    }
    assert all(inspect.isclass(find(path)) for path in CLASSES)


@pytest.mark.parametrize("module", PICKLED)
def test_what_pickles_name_is_still_there(module):
    assert all(callable(find(f"{module}:{name}")) for name in PICKLED[module].split())
    assert importlib.util.find_spec(f"trt_quant.{module}")


def test_submodules_do_not_shadow_exported_names():
    for module in pkgutil.iter_modules(trt_quant.__path__):
        assert module.name not in trt_quant.__all__


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_flags(command):
    parameters = typer.main.get_command(app).commands[command].params
    flags = {flag for parameter in parameters for flag in (*parameter.opts, *parameter.secondary_opts)}
    assert set(COMMANDS[command].split()) <= flags


def test_the_entry_points():
    points = {point.group: point for point in metadata.distribution("trt-quant").entry_points}
    assert (points["console_scripts"].name, points["torch_dynamo_backends"].name) == (
        "trt-quant",
        "trt_quant",
    )
    assert points["console_scripts"].load() is importlib.import_module("trt_quant.cli").main
    assert points["torch_dynamo_backends"].load() is find("dynamo_backend:backend")


def test_results_keep_their_fields():
    class Model(torch.nn.Linear):
        def __init__(self, *sizes):
            super().__init__(*sizes)
            self.unused = torch.nn.Linear(64, 64)

        def forward(self, x):
            return super().forward(x).lgamma()

    model, x = Model(4, 4).eval(), torch.randn(2, 4)
    with pytest.warns(trt_quant.TrtQuantWarning, match="unused"):
        compiled = trt_quant.compile(model, [x], target="sm89")
    report, verification = compiled.report, trt_quant.verify(model, compiled, [x])
    quantized = trt_quant.quantize(model, "int8")
    quality = trt_quant.evaluate(quantized, model, [x])
    ranking = trt_quant.verify(
        quantized, trt_quant.compile(quantized, [x], target="sm89"), [x], float_model=model
    ).ranking
    found = {
        "compiled": compiled,
        "kernel": report.kernels[0],
        "cost": report.cost,
        "omission": report.left_out[0],
        "rank": ranking[0],
        "quality": quality,
        "sample": quality.samples[0],
        "input": trt_quant.Input((2, 4)),
        "error": trt_quant.TrtQuantError("cause"),
        "report": report,
        "layer": report.layers[0],
        "fallback": report.fallbacks[0],
        "advice": report.advice[0],
        "verification": verification,
        "check": verification.layers[0],
        "engine": compiled.engines[0],
        "tensor": compiled.engines[0].inputs[0],
    }
    for kind, names in FIELDS.items():
        assert [name for name in names.split() if not hasattr(found[kind], name)] == [], kind
    data = report.to_dict()
    assert set(FIELDS["report"].split()) <= data.keys()
    assert set(FIELDS["layer"].split()) <= data["layers"][0].keys()
    assert set(FIELDS["quality"].split()) <= quality.to_dict().keys()
    assert set(FIELDS["verification"].split()) - {"failures"} <= verification.to_dict().keys()
    assert (type(report.layers[0].mode), type(report.fallbacks[0].reason)) == (str, str)
    assert dataclasses.is_dataclass(report)
    assert isinstance(compiled, trt_quant.CompiledModule)
    assert isinstance(compiled, torch.nn.Module)


def test_the_environment_variables(tmp_path, monkeypatch):
    model, x = torch.nn.Linear(4, 4).eval(), torch.randn(2, 4)
    monkeypatch.setenv("TRT_QUANT_CACHE_DIR", str(tmp_path))
    for switch, entries in (("off", 0), ("on", 1)):
        monkeypatch.setenv("TRT_QUANT_CACHE", switch)
        trt_quant.compile(model, [x], target="sm89")
        assert len(list(tmp_path.iterdir())) == entries
    monkeypatch.setenv("TRT_QUANT_CACHE", "off")
    monkeypatch.setenv("TRT_QUANT_DUMP", str(tmp_path / "dump"))
    trt_quant.compile(model, [x], target="sm89")
    assert any((tmp_path / "dump").iterdir())
    options = typer.main.get_command(app).commands["serve"].params
    assert [option.envvar for option in options if "--api-key" in option.opts] == ["TRT_QUANT_API_KEY"]
