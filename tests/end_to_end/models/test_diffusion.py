"""diffusers' models, compiled inside their real pipelines."""

import diffusers
import pytest
import torch
from torch import nn
from torchao.quantization import Float8WeightOnlyConfig, Int8DynamicActivationInt8WeightConfig, quantize_

import trt_quant
from tests.helpers import torchao_recipes
from tests.helpers.diffusion import denoiser_name, generate, pipeline
from tests.helpers.support import assert_verified, build, decibels, with_modelopt
from trt_quant.signature.recording import inputs_of, record_calls


def compile_in_place(pipe, name, *recipe, output_type="latent", **options):
    def run():
        for side in (16, 32):
            generate(pipe, side, side, output_type=output_type)

    options = {"target": "sm120", "simulate": True, **options}
    return trt_quant.compile_submodule(pipe, name, run, *recipe, require_full_compilation=True, **options)


def by_modelopt(preset):
    return lambda model, call: with_modelopt(model, preset, **call)


def by_torchao(config):
    def quantize(model, call):
        quantize_(model, config(set_inductor_config=False))
        return model

    return quantize


def nvfp4_by_torchao(model, call):
    for layer in (module for module in model.modules() if isinstance(module, nn.Linear)):
        layer.weight = nn.Parameter(torchao_recipes.nvfp4(layer.weight.detach()), requires_grad=False)
    return model


SOURCES = {
    "modelopt-fp8": by_modelopt("FP8_DEFAULT"),
    "modelopt-int8": by_modelopt("INT8_DEFAULT"),
    "modelopt-nvfp4": by_modelopt("NVFP4_DEFAULT"),
    "torchao-fp8": by_torchao(Float8WeightOnlyConfig),
    "torchao-int8": by_torchao(Int8DynamicActivationInt8WeightConfig),
    "torchao-nvfp4": nvfp4_by_torchao,
}
# Every model, and each format from both libraries.
CASES = [
    ("unet", "modelopt-fp8"),
    ("sd3", "torchao-int8"),
    ("sd3", "torchao-nvfp4"),
    ("flux", "modelopt-nvfp4"),
    ("wan", "torchao-fp8"),
    ("vae.decoder", "modelopt-int8"),
]


def test_a_pipeline_gives_the_same_image_at_a_size_that_was_not_recorded():
    pipe = pipeline("sd3")
    expected, original = generate(pipe, 24, 16), pipe.transformer
    compiled = compile_in_place(pipe, "transformer")
    assert pipe.transformer is compiled
    assert (compiled.config, compiled.dtype, compiled.device) == (
        original.config,
        original.dtype,
        original.device,
    )
    assert decibels(expected, generate(pipe, 24, 16)) > 80


@pytest.mark.slow
@pytest.mark.parametrize(("model", "source"), CASES)
def test_quantized_by_a_library(model, source):
    is_vae, dtype = "vae" in model, torch.float32 if "torchao" in source else torch.float16
    pipe = pipeline("unet" if is_vae else model, dtype)
    owner, name = (pipe.vae, "decoder") if is_vae else (pipe, denoiser_name(pipe))

    def run(height=24, width=16):
        return generate(pipe, height, width, output_type="pt" if is_vae else "latent")

    original, in_float = getattr(owner, name), run()
    between, *ends = (
        record_calls(original, one, name)[0] for one in (run, lambda: run(16), lambda: run(32, 32))
    )
    quantized = SOURCES[source](original, ends[1])
    compiled = build(quantized, kwarg_inputs=inputs_of(ends, name), require_full_compilation=True)
    assert source.partition("-")[2] in {layer.weight_format.split()[0] for layer in compiled.report.layers}
    assert_verified(quantized, compiled, **between)
    # Roundings flip, so the engine is held to the library's own distance from the float model. Neither
    # library runs NVFP4 inside these pipelines on a CPU.
    setattr(owner, name, quantized)
    floor = 10 if "nvfp4" in source else decibels(in_float, run()) - 3
    compiled.simulates = True
    setattr(owner, name, compiled)
    assert decibels(in_float, run()) > floor


@pytest.mark.slow
def test_a_unet_takes_only_the_sizes_that_its_code_was_traced_for():
    pipe, eager = pipeline("unet"), pipeline("unet")
    in_float = generate(pipe, 24, 16)
    eager.unet = trt_quant.quantize(eager.unet, "w8a8-fp8", lambda: generate(eager, 32, 32), target="sm120")
    compiled = compile_in_place(pipe, "unet", "w8a8-fp8")
    assert compiled.report.shares["native"] > 0.5
    assert decibels(in_float, generate(pipe, 24, 16)) > decibels(in_float, generate(eager, 24, 16)) - 3
    with pytest.raises(trt_quant.TrtQuantError, match=r"dimension 2 is 9, but .* steps of 2"):
        compiled(torch.zeros(2, 4, 9, 8), torch.tensor(1), torch.zeros(2, 6, 64))


def test_quantize_calibrates_on_every_timestep():
    pipe, peaks = pipeline("sd3"), []
    layer = pipe.transformer.transformer_blocks[0].norm1.linear
    with layer.register_forward_pre_hook(lambda _, args: peaks.append(float(args[0].abs().max()))):
        generate(pipe, steps=5)
    assert max(peaks) > 1.05 * peaks[0]
    quantized = trt_quant.quantize(
        pipe.transformer, "w8a8-fp8", lambda: generate(pipe, steps=5), target="sm89"
    )
    scale = quantized.transformer_blocks[0].norm1.linear.input_quantizer.scale
    assert float(scale) * 448 >= 0.999 * max(peaks)


def test_the_part_that_ran_is_named():
    pipe = pipeline("unet")
    with pytest.raises(trt_quant.TrtQuantError, match=r"vae: `run` never called it.*vae\.decoder"):
        trt_quant.compile_submodule(pipe, "vae", lambda: generate(pipe, output_type="pt"))


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["unet", "sd3", "flux", "wan"])
def test_on_the_gpu(model):
    pipe = pipeline(model).to("cuda")
    expected = generate(pipe, 24, 16)
    compile_in_place(pipe, denoiser_name(pipe), target=None, simulate=False, disable_tf32=True)
    assert decibels(expected, generate(pipe, 24, 16)) > 40


@pytest.mark.slow
def test_qwen_image_takes_prompts_of_any_length_between_those_seen():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 16}
    model = diffusers.QwenImageTransformer2DModel(2, 16, 4, 1, axes_dims_rope=(8, 4, 4), **sizes).eval()
    pipe, latents, text = nn.ModuleDict({"denoiser": model}), torch.randn(1, 16, 16), torch.randn(1, 12, 16)

    def denoise(length):
        mask = (torch.arange(length) != 2).long()[None]
        return pipe.denoiser(latents, text[:, :length], mask, torch.ones(1) / 3, [[(1, 4, 4)]]).sample

    expected = denoise(8)
    trt_quant.compile_submodule(
        pipe, "denoiser", lambda: [denoise(4), denoise(12)], target="sm120", simulate=True
    )
    assert decibels(expected, denoise(8)) > 70
