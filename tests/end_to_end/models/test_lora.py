"""LoRA adapters, built in and swapped, against PEFT and diffusers."""

import copy
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import trt_quant
from tests.helpers.checkpoints import edited_json
from tests.helpers.diffusion import generate, pipeline
from tests.helpers.language_models import IDS, VOCABULARY, causal, with_int8_weights
from tests.helpers.support import assert_verified, build, build_for_this_gpu, decibels, mlp, with_modelopt
from trt_quant import TrtQuantError

ROWS = trt_quant.Input(min_shape=(1, 1, 64), max_shape=(2, 8, 64))
X = torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(0))
BASES = {
    "quantize": lambda model: trt_quant.quantize(model, "int4"),
    "torchao": with_int8_weights,
    "modelopt": lambda model: with_modelopt(model, "INT8_WEIGHT_ONLY", X),
}


def adapted(model, targets=("0", "2"), **options):
    config = peft.LoraConfig(
        **{"r": 4, "target_modules": list(targets), "init_lora_weights": False, **options}
    )
    return peft.get_peft_model(copy.deepcopy(model), config).eval()


@pytest.fixture(scope="module")
def base():
    torch.manual_seed(0)
    return trt_quant.quantize(mlp(64, 64, 64, 32), "int8")


@pytest.fixture(scope="module")
def swappable(base):
    return build(base, ROWS, lora_rank=8, lora_modules=["0", "2"])


@pytest.fixture
def folder(base, tmp_path):
    adapted(base).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True, "r": 8},
        {"rank_pattern": {"2": 2}, "alpha_pattern": {"2": 30}},
        {"target_modules": ["2"]},
        {"velora_config": {"num_groups": 2}},
    ],
)
def test_an_adapter_is_swapped_and_turned_off_in_the_same_engine(base, swappable, tmp_path, options):
    model, engines = adapted(base, **options), swappable.engines
    model.save_pretrained(tmp_path)
    swappable.load_lora(tmp_path)
    assert decibels(model(X), swappable.simulate(X)) > 100 > 40 > decibels(model(X), base(X))
    swappable.unload_lora()
    assert decibels(base(X), swappable.simulate(X)) > 100
    assert swappable.engines == engines
    assert [spec.min_shape for spec in engines[0].inputs[1:]] == [(2, 8, 64), (2, 64, 8)]


class Uneven(torch.nn.Module):
    """A block with a few large channels, for which `quantize` rescales both layers."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.up, self.down = (
            torch.nn.LayerNorm(64),
            torch.nn.Linear(64, 64),
            torch.nn.Linear(64, 64),
        )
        self.norm.weight.data[::16] *= 30
        self.up.weight.data[::16] *= 30

    def forward(self, x):
        return self.down(self.up(self.norm(x)))


def calibrated(model):
    return trt_quant.quantize(model.eval(), "w8a8", [(torch.randn(4, 64, 64),)], target="sm89")


def test_an_adapter_of_the_float_model_fits_rescaled_channels(tmp_path):
    model = Uneven()
    quantized, tuned = calibrated(model), adapted(model, ["up", "down"])
    assert all(layer.input_quantizer.pre_scale.min() < 0.5 for layer in (quantized.up, quantized.down))
    tuned.save_pretrained(tmp_path)
    compiled = build(quantized, ROWS, lora_rank=4)
    compiled.load_lora(tmp_path)
    assert decibels(tuned(X), compiled.simulate(X)) > 25 > 10 > decibels(tuned(X), model(X))


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["4"]}, {"bias": "all"}, {"init_lora_weights": "pissa"}]
)
def test_a_model_whose_adapter_could_not_be_turned_off_is_refused(options):
    with pytest.raises(TrtQuantError, match="so it can't be swapped"):
        build(adapted(mlp(64, 64, 64, 32), **options), ROWS, lora_rank=4)


def test_a_saved_file_keeps_its_adapter_and_takes_another(base, swappable, folder):
    swappable.load_lora(folder)
    swappable.save(folder / "model.trtq", simulator=True)
    loaded = trt_quant.load(folder / "model.trtq")
    assert torch.equal(loaded.simulate(X), swappable.simulate(X))
    loaded.load_lora(folder / "adapter_model.safetensors", scale=0)
    assert decibels(base(X), loaded.simulate(X)) > 100


def test_kohyas_names_and_alphas(base, swappable, tmp_path):
    model = adapted(base, ["2"], lora_alpha=3)
    layer = model.get_submodule("base_model.model.2")
    parts = {"lora_down.weight": layer.lora_A.default.weight, "lora_up.weight": layer.lora_B.default.weight}
    tensors = {f"lora_unet_2.{name}": value for name, value in (parts | {"alpha": torch.tensor(3.0)}).items()}
    save_file(tensors | {"lora_te_q.alpha": torch.tensor(1.0)}, tmp_path / "style.safetensors")
    with pytest.warns(trt_quant.TrtQuantWarning, match="lora_te_q.alpha adapt a text encoder"):
        swappable.load_lora(tmp_path / "style.safetensors")
    assert decibels(model(X), swappable.simulate(X)) > 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"r": 9}, "rank for 0 is 9, but the engine takes up to 8"),
        ({"target_modules": ["4"]}, r"4\.lora_A\.weight is for a layer that has no room"),
        ({"use_dora": True}, "is no weight of a plain LoRA"),
        ({"modules_to_save": ["4"]}, "is no weight of a plain LoRA"),
    ],
)
def test_an_adapter_that_does_not_fit_leaves_the_old_one(swappable, folder, options, message):
    swappable.load_lora(folder)
    before = swappable.simulate(X)
    adapted(mlp(64, 64, 64, 32), **options).save_pretrained(folder)
    with pytest.raises(TrtQuantError, match=message):
        swappable.load_lora(folder)
    assert torch.equal(swappable.simulate(X), before)


@pytest.mark.parametrize(
    "change",
    [
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "astra"},
        {"peft_type": "LOHA"},
        {"lora_alpha": "8"},
        {"kasa_config": {"beta": 1}},
        {"of_a_later_peft": True},
    ],
)
def test_a_config_that_is_no_plain_lora_is_refused(swappable, folder, change):
    with edited_json(folder / "adapter_config.json") as config:
        config |= change
    with pytest.raises(TrtQuantError, match=f"adapter_config.json: {next(iter(change))} is"):
        swappable.load_lora(folder)


@pytest.mark.parametrize(
    "change",
    [
        {"init_lora_weights": "eva", "eva_config": {"rho": 2}},
        {"init_lora_weights": "mica", "bias": "lora_only"},
        {"init_lora_weights": True, "corda_config": {"corda_method": "ipm"}},
        {"of_a_later_peft": None},
    ],
)
def test_settings_that_leave_an_adapter_plain_are_taken(base, swappable, folder, change):
    expected = peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)(X)
    with edited_json(folder / "adapter_config.json") as config:
        config |= change
    swappable.load_lora(folder)
    assert decibels(expected, swappable.simulate(X)) > 100


def test_a_model_with_another_kind_of_adapter_is_refused():
    config = peft.IA3Config(target_modules=["0"], feedforward_modules=[])
    with pytest.raises(TrtQuantError, match="peft_type is 'IA3'"):
        build(peft.get_peft_model(mlp(64, 64, 64), config).eval(), ROWS, lora_rank=4)


def test_former_names_are_followed_and_a_tower_that_never_runs_is_skipped(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config={**sizes, "vocab_size": VOCABULARY, "initializer_range": 0.2, "use_cache": False},
        vision_config={**sizes, "image_size": 28, "patch_size": 14},
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    build(model, kwarg_inputs={"input_ids": IDS}, lora_rank=4, lora_modules=["q_proj"]).save(
        tmp_path / "model.trtq", simulator=True
    )
    compiled, file = trt_quant.load(tmp_path / "model.trtq"), tmp_path / "adapter_model.safetensors"
    tuned = adapted(model, ["q_proj"], modules_to_save=["multi_modal_projector"])
    tuned.save_pretrained(tmp_path)
    renamed = {  # As transformers 4.51 had them.
        key.replace("model.language_model", "language_model.model")
        .replace("model.vision_tower", "vision_tower.vision_model")
        .replace("model.multi_modal", "multi_modal"): value.clone()
        for key, value in load_file(file).items()
    }
    save_file(renamed, file)
    with pytest.warns(trt_quant.TrtQuantWarning, match="and 5 more are skipped"):
        compiled.load_lora(tmp_path)
    expected = tuned(input_ids=IDS).logits
    assert decibels(expected, compiled.simulate(input_ids=IDS).logits) > 80
    assert decibels(expected, model(IDS).logits) < 40
    adapted(model, ["q_proj", "lm_head"]).save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(TrtQuantError, match=r"lm_head\.lora_A\.weight is for a layer that has no room"):
        compiled.load_lora(tmp_path)


def test_weights_without_their_config_are_refused(swappable, folder):
    (folder / "adapter_config.json").rename(folder / "elsewhere.json")
    with pytest.raises(TrtQuantError, match=r"adapter_config\.json: this file is missing"):
        swappable.load_lora(folder)
    with pytest.warns(trt_quant.TrtQuantWarning, match="1 is assumed"):
        swappable.load_lora((folder / "adapter_model.safetensors").rename(folder / "legal.safetensors"))


@pytest.mark.parametrize(
    "settings", [{"lora_rank": 0}, {"lora_rank": 2}, {"lora_rank": 4, "lora_modules": ["1"]}]
)
def test_settings_that_do_not_fit_are_refused(base, settings):
    with pytest.raises(TrtQuantError, match="lora_"):
        build(adapted(base), ROWS, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"lora_rank": 8}], ids=["built-in", "swappable"])
@pytest.mark.parametrize("source", BASES)
def test_over_a_base_from_any_source(source, settings):
    model = adapted(BASES[source](mlp(64, 64, 64)))
    compiled = build(model, ROWS, require_full_compilation=True, **settings)
    assert [layer.mode for layer in compiled.report.layers].count("weight_only") == 2
    assert decibels(model(X), compiled.simulate(X)) > 100
    assert_verified(model, compiled, X)


@pytest.mark.slow
def test_a_language_model_generates_with_each_adapter(tmp_path):
    plain = causal(num_hidden_layers=1)
    model = trt_quant.quantize(adapted(plain, ["q_proj", "v_proj"], task_type="CAUSAL_LM"), "int8")
    compiled = trt_quant.compile_language_model(model, target="sm89", lora_rank=4)
    options = {"max_new_tokens": 4, "attention_mask": torch.ones_like(IDS)}
    with_it = model.generate(IDS, **options)
    assert torch.equal(compiled.generate(IDS, simulate=True, **options), with_it)
    compiled.unload_lora()
    with model.disable_adapter():
        without = model.generate(IDS, **options)
    assert torch.equal(compiled.generate(IDS, simulate=True, **options), without)
    assert not torch.equal(with_it, without)


@pytest.mark.slow
def test_a_file_that_diffusers_saved(tmp_path):
    tuned, pipe = pipeline("sd3"), pipeline("sd3")
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["to_q", "to_out.0"], init_lora_weights=False)
    tuned.transformer.add_adapter(config)
    weights = peft.get_peft_model_state_dict(tuned.transformer)
    tuned.save_lora_weights(tmp_path, weights, transformer_lora_adapter_metadata=config.to_dict())
    before = generate(pipe)
    compiled = trt_quant.compile_submodule(
        pipe, "transformer", lambda: generate(pipe), simulate=True, target="sm89", lora_rank=4
    )
    compiled.load_lora(tmp_path)
    assert decibels(generate(tuned), generate(pipe)) > 80 > 60 > decibels(before, generate(pipe))


@pytest.mark.gpu
def test_on_the_gpu(base, folder):
    compiled = build_for_this_gpu(base, ROWS, lora_rank=8)
    assert decibels(base(X), compiled(X)) > 60
    compiled.load_lora(folder)
    assert decibels(compiled.simulate(X), compiled(X)) > 60 > decibels(base(X), compiled(X))


def test_a_checkpoint_with_folded_factors_takes_an_adapter_of_the_float_model(tmp_path):
    folder = Path(__file__).parents[2] / "quantization" / "fixtures" / "state-3"
    model, loaded = (trt_quant.from_pretrained(folder / name) for name in ("float", "quantized"))
    ids = torch.randint(model.config.vocab_size, (4, 16))
    norms = [one.model.layers[0].post_attention_layernorm.weight.float() for one in (model, loaded)]
    assert not torch.allclose(*norms, 0.1)
    tuned = adapted(model, ["up_proj"])
    tuned.save_pretrained(tmp_path / "adapter")
    compiled = build(
        loaded, kwarg_inputs={"input_ids": ids, "use_cache": False}, lora_rank=4, lora_modules=["up_proj"]
    )
    compiled.load_lora(tmp_path / "adapter")
    expected, result = tuned(input_ids=ids).logits, compiled.simulate(input_ids=ids, use_cache=False).logits
    assert decibels(expected, result) > decibels(expected, model(ids).logits) + 10


def kohya_file(path, layers):
    """`layers` has each layer's name in the original code, with its inputs and outputs."""
    tensors = {}
    for index, (name, (inputs, outputs)) in enumerate(layers.items()):
        parts = {"lora_down.weight": torch.randn(2, inputs), "lora_up.weight": torch.randn(outputs, 2) / 8}
        parts["alpha"] = torch.tensor(index + 0.5)
        tensors |= {f"lora_unet_{name}.{part}": tensor for part, tensor in parts.items()}
    save_file(tensors, path)
    return path


def test_kohyas_names_for_flux_are_read_through_diffusers(tmp_path):
    pipe = pipeline("flux")
    shapes = {"hidden_states": (1, 4, 16), "encoder_hidden_states": (1, 3, 64), "pooled_projections": (1, 64)}
    shapes |= {"timestep": (1,), "img_ids": (4, 3), "txt_ids": (3, 3)}
    batch = {name: torch.rand(shape) for name, shape in shapes.items()}
    trt_quant.compile(pipe.transformer, kwarg_inputs=batch, target="sm89", lora_rank=2).save(
        tmp_path / "m.trtq", simulator=True
    )
    compiled, plain = trt_quant.load(tmp_path / "m.trtq"), pipe.transformer(**batch).sample
    layers = {"double_blocks_0_img_attn_qkv": (64, 192), "double_blocks_0_img_mlp_0": (64, 256)}
    compiled.load_lora(file := kohya_file(tmp_path / "style.safetensors", layers))
    pipe.load_lora_weights(file)
    expected = pipe.transformer(**batch).sample
    assert decibels(expected, plain) < 40 < 80 < decibels(expected, compiled.simulate(**batch).sample)
    # Half an adapter is never applied.
    for stray in ("double_blocks_1_img_mlp_0", "double_blocks_0_img_other"):
        with pytest.raises(TrtQuantError, match="no room for an adapter"):
            compiled.load_lora(kohya_file(file, {**layers, stray: (64, 256)}))


@pytest.mark.slow
def test_kohyas_names_for_sdxl_are_read_through_diffusers(tmp_path):
    unet = pipeline("unet").unet
    batch = {"sample": torch.randn(1, 4, 8, 8), "timestep": torch.tensor(3.0)}
    batch["encoder_hidden_states"] = torch.randn(1, 3, 64)
    compiled = trt_quant.compile(unet, kwarg_inputs=batch, target="sm89", lora_rank=2)
    block = "middle_block_1_transformer_blocks_0"
    layers = {
        f"{block}_attn2_to_v": (64, 32),
        f"{block}_attn1_to_out_0": (32, 32),
        f"{block}_ff_net_2": (128, 32),
    }
    compiled.load_lora(file := kohya_file(tmp_path / "style.safetensors", layers))
    # diffusers' own loading ignores some layers' alphas, so the weights are changed as Kohya defines it.
    plain, tensors = unet(**batch).sample, load_file(file)
    for name, path in zip(layers, ("attn2.to_v", "attn1.to_out.0", "ff.net.2"), strict=True):
        parts = ("lora_down.weight", "lora_up.weight", "alpha")
        down, up, alpha = (tensors[f"lora_unet_{name}.{part}"] for part in parts)
        layer = unet.get_submodule(f"mid_block.attentions.0.transformer_blocks.0.{path}")
        layer.weight += alpha / 2 * up @ down
    expected = unet(**batch).sample
    assert decibels(expected, plain) < 40 < 80 < decibels(expected, compiled.simulate(**batch).sample)
