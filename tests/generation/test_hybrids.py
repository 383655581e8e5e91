"""Models with recurrent and convolution states generate what transformers does."""

import functools
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import trt_quant
from tests.helpers.language_models import (
    IDS,
    MASK,
    VOCABULARY,
    assert_generates_alone,
    build,
    causal,
    eager_text,
    tokenizer,
)
from tests.helpers.serving import client_for, serving
from tests.helpers.support import assert_verified
from trt_quant import TrtQuantError
from trt_quant.api.compiled import artifact_of
from trt_quant.generation.kv_cache import UPDATED, specs_of
from trt_quant.generation.states import StateLayer
from trt_quant.quantization.legacy import quantize_linear_layers
from trt_quant.runtime.engine import Engine

_MAMBA_2 = {
    "mamba_d_ssm": 128,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_state": 16,
    "mamba_n_groups": 2,
}
HYBRIDS = {
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        "num_key_value_heads": 2,
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 16,
    },
    # transformers limits the time step in prefill alone.
    "falcon_h1": {
        "num_key_value_heads": 2,
        "num_hidden_layers": 1,
        "time_step_limit": (0.5, 9.0),
        **_MAMBA_2,
    },
    "mamba": {"num_hidden_layers": 1},
}
EACH = ["lfm2", *(pytest.param(name, marks=pytest.mark.slow) for name in list(HYBRIDS)[1:])]


def hybrid(architecture, **changes):
    settings = {"max_position_embeddings": 512, "eos_token_id": None}
    return causal(architecture, **settings | HYBRIDS[architecture] | changes)


@functools.cache
def pair(architecture):
    model = hybrid(architecture)
    return model, build(model, tokenizer=tokenizer(), max_length=320)


@pytest.mark.parametrize("simulate", [True, pytest.param(False, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("architecture", EACH)
def test_prompts_of_unequal_lengths_and_across_chunks(architecture, simulate):
    """One is shorter than the convolution's kernel, and one is a token longer than a chunk."""
    model, compiled = pair(architecture)
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(1, VOCABULARY, (n,), generator=generator).tolist() for n in (300, 1, 257, 5)]
    assert_generates_alone(model, compiled, prompts, 4, simulate)
    assert (len(compiled.engines), compiled.report.fallbacks) == (1, [])


@pytest.mark.parametrize("architecture", EACH)
def test_beams_reorder_the_states(architecture):
    model, compiled = pair(architecture)
    options = {"max_new_tokens": 6, "num_beams": 4, "num_return_sequences": 4}
    expected = model.generate(IDS[:1], attention_mask=MASK[:1], **options)
    assert torch.equal(compiled.generate(IDS[:1], simulate=True, **options), expected)


@pytest.mark.parametrize("architecture", EACH)
def test_verify_covers_the_states(architecture):
    model, compiled = pair(architecture)
    assert any("decoding after" in one.name for one in assert_verified(model, compiled, IDS, MASK).others)


@pytest.mark.slow
def test_verify_passes_when_every_trial_starts_from_an_empty_cache():
    model = hybrid("lfm2")
    assert_verified(model, build(model, max_length=3), IDS[:, :3])


def test_verify_finds_a_state_that_is_kept_wrongly(monkeypatch):
    """The exported step has the fault too, so only transformers' own cache can show it."""
    write = StateLayer._write
    monkeypatch.setattr(StateLayer, "_write", lambda *given: write(*given[:3], given[3] * 0.99))
    model = hybrid("lfm2")
    failures = trt_quant.verify(model, build(model, max_length=16), [IDS]).failures
    assert failures
    assert all("states_0" in one.problem for one in failures)


@pytest.mark.parametrize("architecture", EACH)
def test_the_server_starts_each_request_from_zeros(architecture):
    model, compiled = pair(architecture)
    requests = [("The ferry leaves", 9), ("Bees", 2), ("Prices rose in spring,", 4), ("a", 6)] * 2
    assert artifact_of(compiled).main.signature.rows_mix_at is None
    with serving(compiled) as address, ThreadPoolExecutor(6) as pool:
        create = functools.partial(client_for(address).completions.create, model="tiny")
        answers = list(pool.map(lambda one: create(prompt=one[0], max_tokens=one[1]), requests))
    assert [one.choices[0].text for one in answers] == [eager_text(model, *one) for one in requests[:4]] * 2


def test_states_have_fixed_addresses_and_count_as_cache(monkeypatch):
    compiled, seen, evaluate = pair("lfm2")[1], [], Engine.simulate

    def watch(engine, inputs, device):
        seen.append([(tensor.data_ptr(), tensor.shape) for tensor in inputs])
        return evaluate(engine, inputs, device)

    monkeypatch.setattr(Engine, "simulate", watch)
    compiled.generate(IDS, 4, attention_mask=MASK, simulate=True)
    assert seen[-1] == seen[-2] == seen[-3]
    assert compiled.engines[0].aliases["states_0"] == "cache_states_0"
    # For four rows in FP32: three tokens of 64 channels, and keys and values of two heads of 16.
    assert compiled.report.memory.cache == 4 * 4 * (3 * 64 + 2 * 320 * 2 * 16)


def test_a_saved_file_has_a_format_that_earlier_releases_refuse(tmp_path):
    model, compiled = pair("lfm2")
    compiled.save(path := tmp_path / "m.trtq", simulator=True)
    assert json.loads(zipfile.ZipFile(path).read("manifest.json"))["version"] == 5
    assert trt_quant.load(path).generate("Bees", 5, simulate=True) == eager_text(model, "Bees", 5)


def test_a_direct_call_takes_padding_on_either_side_but_no_gaps():
    model, compiled = pair("lfm2")
    mask = torch.stack([MASK[0], MASK[1], MASK[1].flip(0)])
    for row, own, logits in zip(IDS, mask.bool(), compiled.simulate(IDS, mask).logits, strict=True):
        torch.testing.assert_close(logits[own], model(row[None, own]).logits[0], rtol=1e-4, atol=1e-4)
    with pytest.raises(TrtQuantError, match="masks tokens between others"):
        compiled.simulate(IDS[:1, :3], torch.tensor([[1, 0, 1]]))


def test_there_is_no_growing_cache():
    with pytest.raises(TrtQuantError, match="states has no growing cache"):
        build(hybrid("lfm2"), growing_cache=True)


@pytest.mark.parametrize(
    ("architecture", "sizes", "in_float"),
    [
        ("qwen3_5_text", {}, {"conv1d", "in_proj_a", "in_proj_b"}),
        ("mamba", {"hidden_size": 256, "intermediate_size": 512}, {"conv1d", "x_proj", "dt_proj"}),
    ],
)
def test_quantize_leaves_the_small_parameters_of_a_recurrence_in_float(architecture, sizes, in_float):
    model = hybrid(architecture, **sizes)
    quantized = trt_quant.quantize(model, "int4", [IDS])
    path = next(name for name, _ in model.named_parameters() if name.endswith("A_log")).removesuffix(".A_log")
    mixer, before = quantized.get_submodule(path), model.get_submodule(path)
    layers = {name: one for name, one in before.named_children() if "proj" in name or "conv" in name}
    kept = {name for name, one in layers.items() if torch.equal(getattr(mixer, name).weight, one.weight)}
    assert kept == in_float
    assert torch.equal(mixer.A_log, before.A_log)


@pytest.mark.slow
def test_a_decoding_step_moves_little_more_than_its_weights_and_states():
    """Two layers of Qwen3.5-0.8B. The builder copies a state once before it writes it in place."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "head_dim": 256}
    sizes |= {f"linear_num_{side}_heads": 16 for side in ("key", "value")}
    sizes |= {f"linear_{side}_head_dim": 128 for side in ("key", "value")}
    model = hybrid("qwen3_5_text", initializer_range=0.02, **sizes).to(torch.bfloat16)
    compiled = build(quantize_linear_layers(model, "int4/128"), max_batch=1, max_length=64)
    specs = specs_of(artifact_of(compiled).main)
    keys, values, states = (
        sum(torch.Size(one.max_shape).numel() * one.dtype.itemsize for one in specs[name]) for name in UPDATED
    )
    weights = 0.5 * sum(one.weight.numel() for one in model.modules() if isinstance(one, torch.nn.Linear))
    assert states > 16 * 128 * 128 * 4
    assert compiled.report.cost.bytes_moved <= 1.2 * (weights * (1 + 4 / 128) + keys + values + 2 * states)
