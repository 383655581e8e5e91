import copy
import io
import itertools
import json
import re
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import trt_quant
from tests.helpers.support import Function, assert_simulates, assert_verified, build, decibels, mlp, modes
from trt_quant import TrtQuantError, autoquant
from trt_quant.formats import PackedWeight
from trt_quant.targets.quirks import Quirk
from trt_quant.upstream.toolchain import choose_toolchain


def families(model):
    return {
        name.removesuffix(".weight_packed"): module.format.family
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, PackedWeight)
    }


def stored_bytes(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def uniformly(model, name):
    """Every matrix in one format, by a choice file."""
    formats = {path: name for path, weight in model.named_parameters() if weight.dim() == 2}
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "choice.json")).write_text(
            json.dumps({"trt_quant_choice": 2, "formats": formats})
        )
        return autoquant(model, choice=file)


def branches(*gains, outputs=128):
    """Parallel layers, each as important to the output as its gain."""
    layers = nn.ModuleList(nn.Linear(128, outputs, bias=False) for _ in gains)
    return Function(
        lambda self, x: sum(gain * layer(x) for gain, layer in zip(gains, self.layers, strict=True)),
        layers=layers,
    )


@pytest.fixture
def x():
    return torch.randn(64, 128)


def test_each_layer_gets_the_precision_that_it_needs(x):
    model = branches(1000, 30, 1)
    quantized = autoquant(model, [(x,)], min_sqnr_db=70, target="sm89")
    assert families(quantized) == {"layers.1": "int8", "layers.2": "int4"}
    assert decibels(model(x), quantized(x)) >= 70


@pytest.mark.slow
@pytest.mark.parametrize("budget", [28, 36])
def test_no_assignment_of_uniform_formats_is_smaller(budget, x):
    # Wide enough for a second format to save more than its kernel costs.
    model, x = branches(8, 4, 2, 1, outputs=4096), x[:8]
    quantized = autoquant(model, [x], min_sqnr_db=budget, target="sm120")
    assert decibels(model(x), quantized(x)) >= budget
    variants = [uniformly(model, name) for name in ("int8", "int4/128", "int4/64", "nvfp4")]
    model_of_picks, expected = branches(8, 4, 2, 1), model(x)
    for picks in itertools.product(variants, repeat=4):
        model_of_picks.layers = nn.ModuleList(pick.layers[index] for index, pick in enumerate(picks))
        if decibels(expected, model_of_picks(x)) > budget + 0.2:
            assert stored_bytes(quantized) <= stored_bytes(model_of_picks)


def test_the_original_and_the_random_state_are_left_alone(x):
    model = nn.Sequential(nn.Linear(128, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 32)).train()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    quantized = autoquant(model, [(x,)], target="sm89")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not quantized.training
    for parameter in quantized.parameters():
        parameter.data.zero_()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert trt_quant.detect(model) == []


@pytest.mark.parametrize(("target", "family"), [("sm75", "int8"), ("sm86", "int4"), (None, "int4")])
def test_only_formats_of_the_target_are_used(target, family, x):
    # TensorRT-RTX has no FP32 matmul for sm75.
    x = x.half()
    quantized = autoquant(mlp(128, 128, dtype=x.dtype), [(x,)], min_sqnr_db=5, target=target)
    assert families(quantized) == {"0": family}
    assert modes(build(quantized, x, target=target)) == ["weight_only"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("budget", [12, 30])
def test_16_bit_models(dtype, budget, x):
    model, x = mlp(128, 128, 32, dtype=dtype), x.to(dtype)
    quantized = autoquant(model, [(x,)], min_sqnr_db=budget, target="sm120")
    compiled = build(quantized, x)
    assert_verified(quantized, compiled, x)
    assert decibels(model(x), compiled.simulate(x)) > budget - 0.2


def test_every_output_keeps_the_budget(x):
    model = Function(
        lambda self, x: {"loud": 1000 * self.a(x), "soft": self.b(x)}, a=mlp(128, 128), b=mlp(128, 128)
    )
    quantized = autoquant(model, [(x,)], min_sqnr_db=35, target="sm89")
    assert decibels(model(x)["soft"], quantized(x)["soft"]) >= 35


def test_masked_logits_are_no_error(x):
    model = Function(lambda self, x: self.layer(x).masked_fill(x > 1, -torch.inf), layer=nn.Linear(128, 128))
    assert families(autoquant(model, [(x,)], min_sqnr_db=40, target="sm89")) == {"layer": "int8"}


def test_a_layer_that_the_batches_never_reach_keeps_8_bits(x):
    model = branches(30, 1, 0, outputs=4096)
    assert families(autoquant(model, [(x,)], min_sqnr_db=40, target="sm89"))["layers.2"] == "int8"


@pytest.mark.parametrize(
    "name", ["int8", *(pytest.param(name, marks=pytest.mark.slow) for name in ("fp8", "int4/128", "nvfp4"))]
)
def test_gpt2_has_blocks_along_its_inputs_and_one_tied_table(name):
    config = transformers.GPT2Config(n_layer=1, n_embd=128, n_head=2, vocab_size=512, n_positions=32)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(512, (2, 16))
    # One loud output channel would drown its neighbours in a block along the outputs.
    model.transformer.h[0].mlp.c_fc.weight.data[:, 0] *= 100
    quantized = uniformly(model, name)
    assert quantized.lm_head.weight_packed is quantized.transformer.wte.weight_packed
    weights = (gpt.transformer.h[0].mlp.c_fc.weight[:, 1:16] for gpt in (model, quantized))
    assert decibels(*weights) > 17
    compiled = build(quantized, ids)
    is_folded = name == "fp8" and Quirk.FOLDED_FP8 in choose_toolchain("sm120")[0].quirks
    mode = "emulated" if name == "nvfp4" or is_folded else "weight_only"
    assert {layer.mode for layer in compiled.report.layers if layer.kind == "linear"} == {mode}
    assert [table.name for table in compiled.report.embeddings] == ["transformer.wte", "transformer.wpe"]
    assert compiled.report.weight_bytes < 1.1 * stored_bytes(quantized)
    assert_verified(quantized, compiled, ids)


def test_hugging_face_batches_outputs_and_caches():
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=256, n_positions=32)
    model = transformers.GPT2LMHeadModel(config).eval()
    batches = [transformers.BatchEncoding({"input_ids": torch.randint(256, (2, 16))}) for _ in range(2)]
    quantized = autoquant(model, iter(batches), min_sqnr_db=30, target="sm89")
    expected, actual = (torch.cat([gpt(**batch).logits for batch in batches]) for gpt in (model, quantized))
    assert decibels(expected, actual) >= 30
    assert {"lm_head", "transformer.wte", "transformer.wpe"} <= set(families(quantized))
    assert quantized(**batches[0]).past_key_values is not None


def test_convolutions_and_attention():
    model = Function(
        lambda self, x: self.attention(*[self.up(self.middle(self.stem(x))).flatten(2).mT] * 3)[0],
        stem=nn.Conv2d(3, 32, 3),
        middle=nn.Conv2d(32, 48, 3),
        up=nn.ConvTranspose2d(48, 64, 2, stride=2),
        attention=nn.MultiheadAttention(64, 2, batch_first=True),
    )
    x = torch.randn(2, 3, 8, 8)
    quantized = autoquant(model, [(x,)], min_sqnr_db=30, target="sm89")
    assert set(families(quantized)) == {
        "middle",
        "up",
        "attention.in_proj_weight_packed",
        "attention.out_proj",
    }
    assert quantized.up.weight_packed.scale.shape == (1, 64, 1, 1)
    assert_simulates(quantized, build(quantized, x), x)


def test_a_metric_decides_in_place_of_the_noise(x):
    model = Function(lambda self, x: (self.a(x), self.b(x)), a=nn.Linear(128, 4096), b=nn.Linear(128, 128))
    wanted = model(x)[1]
    quantized = autoquant(
        model, [(x,)], target="sm89", metric=lambda m: decibels(wanted, m(x)[1]), min_score=40
    )
    assert families(quantized) == {"a": "int4", "b": "int8"}


def test_the_runs_grow_linearly_with_the_layers(x):
    def runs(layers):
        model, calls = branches(*range(1, layers + 1)), []
        model.register_forward_hook(lambda *_: calls.append(1))
        autoquant(model, [(x,)], min_sqnr_db=30, target="sm120")
        return len(calls)

    assert 8 < runs(32) <= 4 * runs(8)


def test_an_unreachable_budget_names_the_best_figure(x):
    model = mlp(128, 128)
    with pytest.raises(TrtQuantError, match=r"90\.0 dB is out of reach") as caught:
        autoquant(model, [(x,)], min_sqnr_db=90, target="sm89")
    best = float(re.search(r"best figure is ([\d.]+) dB", str(caught.value))[1])
    assert best == pytest.approx(decibels(model(x), uniformly(model, "int8")(x)), abs=0.06)
    with pytest.raises(TrtQuantError, match=r"best figure is a score of 0\.5, which is the float model's"):
        autoquant(model, [(x,)], target="sm89", metric=lambda _: 0.5, min_score=0.9)


def test_progress_shows_on_a_terminal_only(x, monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    autoquant(mlp(128, 128, 128), [(x,)], target="sm89")
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    autoquant(mlp(128, 128, 128), [(x,)], target="sm89")
    assert "weight 2 of 2" in terminal.getvalue()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": []}, "is empty"),
        ({"batches": None}, "is a NoneType"),
        ({"batches": torch.ones(2, 128)}, "is a Tensor"),
        ({"batches": ["some text"]}, "batch 0: it is a str"),
        ({"batches": [(torch.ones(2, 128), torch.ones(2))]}, "batch 0: the model fails.*labels"),
        ({"batches": [torch.full((2, 128), torch.nan)]}, "holds NaN"),
        ({"min_sqnr_db": "30"}, "Pass a number"),
        ({"min_sqnr_db": float("nan")}, "Pass a number"),
        ({"metric": len}, "go together"),
        ({"metric": lambda _: None, "min_score": 1}, "returned a NoneType"),
        ({"target": "sm42"}, "not a known target"),
        ({"choice": "choice.json"}, "would have no effect"),
        ({"save_choice": "/no/such/folder/choice.json"}, "there is no folder"),
        ({"model": nn.ReLU()}, "no linear layer"),
        ({"model": "gpt2"}, "is a str"),
    ],
)
def test_bad_arguments(options, message, x):
    with pytest.raises(TrtQuantError, match=message):
        autoquant(**{"model": mlp(128, 32), "batches": [(x,)], **options})


def test_unsound_and_quantized_models_are_refused(x):
    model = mlp(128, 32)
    with pytest.raises(TrtQuantError, match="quantized already"):
        autoquant(uniformly(model, "int8"), [(x,)])
    model[0].weight.data[0, 0] = torch.inf
    with pytest.raises(TrtQuantError, match=r"0\.weight: it holds NaN or infinity"):
        autoquant(model, [(x,)])


def test_a_saved_choice_gives_the_same_model_without_running_it(x, tmp_path):
    model, path = branches(1000, 30, 1), tmp_path / "choice.json"
    searched = autoquant(model, [(x,)], min_sqnr_db=70, target="sm120", save_choice=path)
    assert json.loads(path.read_text())["formats"]["layers.0.weight"] == "float"
    model.register_forward_hook(lambda *_: pytest.fail("the model ran"))
    torch.testing.assert_close(
        autoquant(model, choice=path).state_dict(), searched.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_choice_edited_on_windows(encoding, tmp_path):
    path = tmp_path / "choice.json"
    path.write_text('{"formats": {"0.weight": "FP8 "},\r\n"trt_quant_choice": 1}\r\n', encoding=encoding)
    assert families(autoquant(mlp(128, 32), choice=path)) == {"0": "fp8"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "can't be read"),
        ("", "not JSON"),
        ("[]", "no saved choice"),
        ('{"trt_quant_choice": 3}', "its version is 3"),
        ('{"trt_quant_choice": 1, "formats": []}', "must be an object"),
        ('{"trt_quant_choice": 1, "formats": {}}', "no format for '0.weight'"),
        ('{"trt_quant_choice": 1, "formats": {"0.weigth": "int8"}}', "Did you mean '0.weight'"),
        ('{"trt_quant_choice": 1, "formats": {"0.weight": "int3"}}', "'int3' is no format"),
        ('{"trt_quant_choice": 1, "formats": {"0.weight": "int8", "0.weight": "fp8"}}', "twice"),
        ('{"trt_quant_choice": 1, "formats": {"0.weight": "nvfp4"}}', "sm89 does not have"),
    ],
)
def test_bad_choice_files(text, message, tmp_path):
    path = tmp_path / "choice.json"
    if text is not None:
        path.write_text(text)
    with pytest.raises(TrtQuantError, match=rf"choice\.json: .*{message}"):
        autoquant(mlp(128, 32), choice=path, target="sm89")


@pytest.mark.parametrize(
    "cut", [lambda y: y.split(128, 2), lambda y: (y[..., :128], y[..., 128:256], y[..., -128:])]
)
def test_a_fused_projection_split_into_heads(cut):
    def attend(self, x):
        heads = (part.view(2, -1, 2, 64).transpose(1, 2) for part in cut(self.projection(x)))
        return nn.functional.scaled_dot_product_attention(*heads)

    quantized, x = (
        uniformly(Function(attend, projection=nn.Linear(128, 384)), "int8"),
        torch.randn(2, 16, 128),
    )
    assert_simulates(quantized, build(quantized, x), x)
