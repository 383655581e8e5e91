"""What `quantize` returns saves itself, and the checkpoint gives the same model again."""

import copy
import json
import pickle

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import trt_quant
from benchmarks.sweep.configs import small_config
from tests.helpers.checkpoints import (
    IDS,
    PIXELS,
    edited_json,
    edited_tensors,
    output_of,
    packed_weights,
    tiny,
)
from tests.helpers.diffusion import pipeline
from tests.helpers.experts import mixture
from tests.helpers.language_models import tokenizer
from tests.helpers.support import decibels
from trt_quant import TrtQuantError, from_pretrained, quantize


def saved(folder, recipe, architecture="llama", **changes):
    model = tiny(architecture, **changes)
    small = quantize(model, recipe, [PIXELS if architecture == "resnet" else IDS], target="sm120")
    small.save_pretrained(folder)
    return (
        model,
        small,
        json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"],
    )


def assert_same(loaded, small):
    assert [w.format for w in packed_weights(loaded).values()] == [
        w.format for w in packed_weights(small).values()
    ]
    assert torch.equal(output_of(loaded).float(), output_of(small))


@pytest.mark.parametrize("recipe", ["int8", "fp8", "int4", "w8a8", "w8a8-fp8", "w4a4-nvfp4"])
def test_transformers_reads_a_llama(tmp_path, recipe):
    model, small, method = saved(tmp_path, recipe, tie_word_embeddings=recipe != "fp8")
    assert method == "compressed-tensors"
    assert_same(from_pretrained(tmp_path), small)
    # compressed-tensors unpacks NVFP4 only to BF16.
    dtype = torch.bfloat16 if "nvfp4" in recipe else None
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype or "auto")
    if "a" in recipe:
        # Rounded activations flip with the last bit, so only one layer at a time can agree.
        x = torch.randn(2, 5, 128).half() / 2
        output_of(theirs)
        # Their norm has the layer's smoothing scales.
        block, read = (one.model.layers[0] for one in (small, theirs))
        normed = block.post_attention_layernorm(x)
        ours, other = (
            block.mlp.gate_proj(normed),
            read.mlp.gate_proj(read.post_attention_layernorm(x.to(theirs.dtype))),
        )
        assert decibels(ours, other) > decibels(ours, block.mlp.gate_proj.forward(normed)) + 3
    else:
        assert (
            decibels(output_of(small), output_of(theirs)) > decibels(output_of(model), output_of(small)) + 30
        )


@pytest.mark.parametrize(
    ("architecture", "recipe", "changes"),
    [
        ("gpt2", "w8a8", {}),
        ("llama", "int4", {"intermediate_size": 80, "tie_word_embeddings": True}),
        ("resnet", "w8a8-fp8", {"embedding_size": 32, "hidden_sizes": [32], "layer_type": "basic"}),
    ],
)
def test_our_own_layout_holds_the_rest_and_other_loaders_refuse_it(tmp_path, architecture, recipe, changes):
    with pytest.warns(trt_quant.TrtQuantWarning, match="only trt_quant.from_pretrained can read"):
        model, small, method = saved(tmp_path, recipe, architecture, **changes)
    assert method == "trt-quant"
    assert_same(from_pretrained(tmp_path), small)
    with pytest.raises(RuntimeError, match="mismatched"):
        type(model).from_pretrained(tmp_path)
    with edited_json(tmp_path / "config.json") as config:
        next(iter(config["quantization_config"]["layers"].values()))["weight"]["format"] = 7
    with pytest.raises(TrtQuantError, match=r"config\.json: quantization_config\.layers\..* can't be read"):
        from_pretrained(tmp_path)


def test_the_tokenizer_goes_along_and_the_float_checkpoint_is_safe(tmp_path):
    tiny().save_pretrained(tmp_path / "float")
    tokenizer().save_pretrained(tmp_path / "float")
    small = trt_quant.autoquant(from_pretrained(tmp_path / "float"), [IDS], 20, "sm89")
    with pytest.raises(TrtQuantError, match="`push_to_hub` does not apply"):
        small.save_pretrained(tmp_path / "small", push_to_hub=True)
    small.save_pretrained(tmp_path / "small", max_shard_size="50KB", push_to_hub=False, is_main_process=True)
    assert_same(from_pretrained(tmp_path / "small"), small)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "small")("Bees") == tokenizer()("Bees")
    _, other, _ = saved(tmp_path / "small", "int8")
    assert_same(from_pretrained(tmp_path / "small"), other)
    assert [path.name for path in (tmp_path / "small").glob("*safetensors*")] == ["model.safetensors"]
    with pytest.raises(TrtQuantError, match="would replace the checkpoint that the model came from"):
        small.save_pretrained(tmp_path / "float")
    with pytest.raises(TrtQuantError, match="could not be written"):
        small.save_pretrained(tmp_path / "float" / "config.json" / "x")


def test_saving_removes_the_old_shards_and_no_other_file(tmp_path):
    users = [
        "model_finetuned.safetensors",
        "model-best.safetensors",
        "model.safetensors.bak",
        "model.fp16.safetensors",
        "model-00001-of-00002.safetensors.bak",
        "diffusion_pytorch_model.safetensors",
    ]
    tiny().save_pretrained(tmp_path, max_shard_size="50KB")
    for name in users:
        (tmp_path / name).write_text(name)
    _, small, _ = saved(tmp_path, "int8")
    assert {path.name for path in tmp_path.glob("*safetensors*")} == {*users, "model.safetensors"}
    assert [(tmp_path / name).read_text() for name in users] == users
    assert_same(from_pretrained(tmp_path), small)


def test_scales_of_another_table_are_refused(tmp_path):
    saved(tmp_path, "int8")
    with edited_tensors(tmp_path) as tensors:
        tensors["lm_head.weight"][0] *= 1.3
    with pytest.raises(TrtQuantError, match=r"lm_head\.weight does not match the scales"):
        from_pretrained(tmp_path)


def test_a_damaged_state_file_is_named(tmp_path):
    saved(tmp_path, "int8")
    save_file({"other": torch.ones(1)}, tmp_path / "trt_quant.state")
    with pytest.raises(TrtQuantError, match=r"trt_quant\.state: it can't be read"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(("architecture", "recipe"), [("llama", "int4"), ("llama", "w8a8"), ("gpt2", "w8a8")])
def test_a_loaded_checkpoint_of_ours_saves_the_same_files_again(tmp_path, architecture, recipe):
    saved(first := tmp_path / "first", recipe, architecture)
    loaded = from_pretrained(first)
    loaded.save_pretrained(second := tmp_path / "second")
    assert sorted(path.name for path in second.iterdir()) == sorted(path.name for path in first.iterdir())
    for name in ("model.safetensors", "trt_quant.state"):
        if (first / name).exists():
            tensors = (load_file(folder / name) for folder in (first, second))
            torch.testing.assert_close(*tensors, rtol=0, atol=0, check_dtype=False)
    assert torch.equal(output_of(from_pretrained(second)), output_of(loaded))
    with pytest.raises(TrtQuantError, match="would replace the checkpoint"):
        loaded.save_pretrained(first)


def test_a_diffusion_transformer(tmp_path):
    inputs = {
        "hidden_states": torch.randn(2, 4, 8, 8),
        "encoder_hidden_states": torch.randn(2, 6, 64),
        "pooled_projections": torch.randn(2, 64),
        "timestep": torch.tensor([10.0, 500.0]),
    }
    small = quantize(pipeline("sd3").transformer, "w8a8", [inputs], target="sm89")
    small.save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path)
    assert (loaded.dtype, len(packed_weights(loaded))) == (torch.float16, len(packed_weights(small)))
    assert torch.equal(
        loaded(**{name: one.half() for name, one in inputs.items()}).sample.float(), small(**inputs).sample
    )


@pytest.mark.parametrize(("family", "recipe"), [("qwen3_moe", "int4"), ("mixtral", "fp8")])
def test_transformers_reads_quantized_experts(tmp_path, family, recipe):
    model = mixture(family)
    small = quantize(model, recipe, target="sm120")
    small.save_pretrained(tmp_path)
    assert_same(from_pretrained(tmp_path), small)
    theirs, info = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert decibels(output_of(small), output_of(theirs)) > decibels(output_of(model), output_of(small)) + 30


@pytest.mark.parametrize(
    ("family", "recipe", "reason"),
    [
        ("llama4_text", "int8", "would replace layers.0.feed_forward.experts"),
        ("gpt_oss", "int8", "has no form for layers.0.mlp.experts"),
        ("falcon", "w4a4-nvfp4", "can't initialize"),
        ("dinov2", "fp8", "can't split"),
    ],
)
def test_what_transformers_would_misread_is_saved_with_a_warning(tmp_path, family, recipe, reason):
    model = transformers.AutoModel.from_config(small_config(family)).eval()
    small = quantize(model, recipe, [IDS] if "a4" in recipe else None, target="sm120")
    with pytest.warns(trt_quant.TrtQuantWarning, match=f"only trt_quant.from_pretrained can read .*{reason}"):
        small.save_pretrained(tmp_path)
    assert_same(from_pretrained(tmp_path), small)


@pytest.mark.parametrize("family", ["t5", "falcon"])
def test_transformers_generates_where_it_must_unpack_while_loading(tmp_path, family):
    auto = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    small = quantize(auto.from_config(small_config(family, decoder_start_token_id=0)).eval(), "int8")
    small.save_pretrained(tmp_path)
    ours, theirs = (one.generate(IDS, max_new_tokens=3) for one in (small, auto.from_pretrained(tmp_path)))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_a_part_of_a_copy_or_of_a_loaded_model_saves_itself(tmp_path, architecture):
    _, small, _ = saved(tmp_path / "whole", "int8", architecture)
    for whole in (copy.deepcopy(small), pickle.loads(pickle.dumps(from_pretrained(tmp_path / "whole")))):
        whole.base_model.save_pretrained(tmp_path / "part")
        assert torch.equal(output_of(from_pretrained(tmp_path / "part")), output_of(small.base_model))


def test_a_float_model_that_was_given_a_quantized_part(tmp_path):
    model = tiny()
    model.model = quantize(model.model, "int8")
    with pytest.raises(TrtQuantError, match=r"can't store a packed weight\. Call \S+save_checkpoint"):
        model.to(model.model.dtype).save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))
    trt_quant.checkpoints.writing.save_checkpoint(model, tmp_path)
    assert torch.equal(output_of(from_pretrained(tmp_path)).float(), output_of(model).float())


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))


def with_module(path, module):
    model = tiny()
    model.set_submodule(path, module)
    return model


@pytest.mark.parametrize(
    ("make", "part", "message"),
    [
        (lambda: with_lora(tiny()), "", "can't store a PEFT adapter"),
        (lambda: with_lora(tiny()), "base_model.model", "can't store a PEFT adapter"),
        (lambda: with_module("lm_head", torch.nn.Linear(128, 32, False)), "", "another shape for lm_head"),
        (lambda: with_module("extra", torch.nn.LayerNorm(8)), "", "has no place for extra"),
        (lambda: with_module("model.norm", torch.nn.Identity()), "", "needs model.norm.weight"),
        (lambda: tiny("t5"), "encoder", "T5Stack: transformers doesn't export this class"),
    ],
)
def test_what_could_not_be_read_back_is_refused_before_writing(tmp_path, make, part, message):
    with pytest.raises(TrtQuantError, match=message):
        quantize(make(), "int8").get_submodule(part).save_pretrained(tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_an_adapter_over_a_loaded_checkpoint_is_saved_alone(tmp_path):
    saved(tmp_path / "base", "int8")
    loaded = from_pretrained(tmp_path / "base")
    loaded.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    loaded.save_pretrained(tmp_path / "adapter")
    assert len(load_file(tmp_path / "adapter" / "adapter_model.safetensors")) == 2


def test_a_subclass_is_saved_as_its_base(tmp_path):
    class Mine(transformers.LlamaForCausalLM):
        pass

    small = quantize(Mine(tiny().config).eval(), "int8")
    with pytest.warns(trt_quant.TrtQuantWarning, match="Mine is saved as the LlamaForCausalLM"):
        small.save_pretrained(tmp_path)
    assert_same(from_pretrained(tmp_path), small)


def test_the_sources_settings_are_kept_and_its_other_files_stay_behind(tmp_path):
    tiny().save_pretrained(source := tmp_path / "float")
    tokenizer().save_pretrained(source)
    for name in ("video_preprocessor_config.json", "chat_template.json", "private.json"):
        (source / name).write_text("{}")
    small = quantize(from_pretrained(source), "int8")
    small.save_pretrained(target := tmp_path / "small")
    assert transformers.AutoConfig.from_pretrained(target).use_cache
    assert not small.config.use_cache
    assert {path.name for path in source.iterdir() if not (target / path.name).exists()} == {"private.json"}
    tiny().save_pretrained(target)
    (target / "added_tokens.json").write_text('{"of the old tokenizer": 300}')
    small.save_pretrained(target)
    assert not (target / "added_tokens.json").exists()
    changed = copy.deepcopy(tokenizer())
    changed.model_max_length = 7
    changed.save_pretrained(tmp_path / "users")
    small.save_pretrained(tmp_path / "users")
    with pytest.warns(trt_quant.TrtQuantWarning, match="keeps its own tokenizer_config.json"):
        small.save_pretrained(tmp_path / "users")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "users").model_max_length == 7


def test_a_cast_model_reads_back_though_its_class_makes_fp32_parameters(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.DebertaModel(transformers.DebertaConfig(vocab_size=512, **sizes)).eval()
    small = quantize(model, "w8a8", [IDS], target="sm89")
    with pytest.warns(trt_quant.TrtQuantWarning) as caught:
        small.save_pretrained(tmp_path)
    assert [str(one.message).split()[1] for one in caught] == ["unpacks", "keeps"]
    assert small.dtype == torch.float16
    assert torch.equal(from_pretrained(tmp_path)(IDS)[0].float(), small(IDS)[0])


def test_the_source_is_safe_after_a_change_of_directory_and_for_diffusers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny().save_pretrained("llama")
    (unet := pipeline("sd3").transformer).save_pretrained("pipeline/transformer")
    models = {
        "llama": transformers.AutoModel.from_pretrained("llama"),
        "pipeline/transformer": type(unet).from_pretrained(tmp_path / "pipeline", subfolder="transformer"),
    }
    copies = [(name, quantize(model, "int8")) for name, model in models.items()]
    copies.append(("pipeline/transformer", quantize(from_pretrained("pipeline/transformer"), "int8")))
    monkeypatch.chdir("llama")
    for name, small in copies:
        with pytest.raises(TrtQuantError, match="would replace the checkpoint that the model came from"):
            small.save_pretrained(tmp_path / name)
