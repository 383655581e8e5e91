import contextlib
import copy
import io

import modelopt.torch.opt as mto
import modelopt.torch.quantization as mtq
import pytest
import torch
import transformers
from modelopt.torch.quantization.utils import export_torch_mode, is_torch_export_mode
from torch import nn

import trt_quant
from tests.helpers.recipes import MODELOPT
from tests.helpers.support import (
    Function,
    assert_verified,
    build,
    feeders,
    mlp,
    modelopt_config,
    modes,
    network_layers,
    with_modelopt,
)

PRESETS = sorted(name for name in dir(mtq) if name.endswith("_CFG"))
REFUSED = {
    "MXFP6_DEFAULT_CFG": "FP6",
    "MXINT8_DEFAULT_CFG": "microscaled INT8",
    "NVFP4_FOUR_OVER_SIX_CFG": "searched or learnt block scales",
    "NVFP4_KV_ROTATE_CFG": "Hadamard rotation",
    "NVFP4_W4A4_WEIGHT_LOCAL_HESSIAN_CFG": "searched or learnt block scales",
    "NVFP4_W4A4_WEIGHT_MSE_FP8_SWEEP_CFG": "searched or learnt block scales",
}


def tiny_llama(**options):
    config = transformers.LlamaConfig(
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=128,
        **options,
    )
    return transformers.LlamaForCausalLM(config).eval(), torch.randint(128, (2, 32))


def with_kv_preset(preset, base="FP8_DEFAULT_CFG"):
    config = copy.deepcopy(getattr(mtq, base))
    config["quant_cfg"] += copy.deepcopy(getattr(mtq, preset)["quant_cfg"])
    return config


@pytest.mark.slow_except(
    "FP8_AFFINE_KV_CFG", "MXFP6_DEFAULT_CFG", "NVFP4_FOUR_OVER_SIX_CFG", "NVFP4_W4A4_WEIGHT_LOCAL_HESSIAN_CFG"
)
@pytest.mark.parametrize("preset", [p for p in PRESETS if f"modelopt-{p[:-4]}" not in map(str, MODELOPT)])
def test_every_other_preset_compiles_or_is_refused_by_name(preset):
    model, ids = tiny_llama()
    config = with_kv_preset(preset) if "_KV_" in preset else copy.deepcopy(getattr(mtq, preset))
    # The searches need CUDA. They change the numbers, not the quantizers.
    config["algorithm"] = None if "ROTATE" in preset else "max"
    if "EXPERTS" in preset:
        model = Function(
            lambda m, x: m.block_sparse_moe(x),
            block_sparse_moe=Function(lambda m, x: m.experts(x), experts=mlp(32, 32)),
        )
        ids = torch.randn(2, 32)
    model = mtq.quantize(model, config) if "ROTATE" in preset else with_modelopt(model, config, ids)
    if preset in REFUSED:
        with pytest.raises(trt_quant.TrtQuantError, match=rf"_quantizer: .*{REFUSED[preset]}"):
            build(model, ids)
    else:
        assert_verified(model, build(model, ids), ids)


@pytest.mark.slow_except("INT8_DEFAULT", "FP8_2D_BLOCKWISE_WEIGHT_ONLY", "MXFP8_DEFAULT")
@pytest.mark.parametrize(
    "preset",
    [
        "INT8_DEFAULT",
        "FP8_DEFAULT",
        "FP8_PER_CHANNEL_PER_TOKEN",
        "FP8_2D_BLOCKWISE_WEIGHT_ONLY",
        "INT4_AWQ",
        "NVFP4_DEFAULT",
        "MXFP8_DEFAULT",
        "MXFP4_DEFAULT",
    ],
)
def test_compressed_models(preset):
    x = torch.randn(4, 256).half()
    model = with_modelopt(mlp(256, 256, 128, dtype=x.dtype), preset, x)
    before = build(model, x).report
    mtq.compress(model)
    compiled = build(model, x)
    assert modes(compiled) == [layer.mode for layer in before.layers]
    assert compiled.report.plan_bytes <= 1.05 * before.plan_bytes
    assert compiled.report.unused_quantizers == []
    assert_verified(model, compiled, x)


def test_a_restored_model(tmp_path):
    x = torch.randn(4, 128)
    model = with_modelopt(mlp(128, 128), "INT8_SMOOTHQUANT", x)
    mto.save(model, tmp_path / "model.pt")
    with contextlib.redirect_stdout(io.StringIO()):
        restored = mto.restore(mlp(128, 128), tmp_path / "model.pt")
    torch.testing.assert_close(build(restored, x).simulate(x), model(x))


def test_fp8_attention_with_a_float_softmax_is_emulated():
    model, ids = tiny_llama()
    config = with_kv_preset("FP8_KV_CFG")
    config["quant_cfg"].append({"quantizer_name": "*q_bmm_quantizer", "cfg": {"num_bits": (4, 3)}})
    model = with_modelopt(model.half(), config, ids)
    compiled = build(model, ids)
    (attention,) = (layer for layer in compiled.report.layers if layer.kind == "attention")
    assert (attention.mode, attention.precision) == ("emulated", "fp16")
    assert "softmax is not quantized" in attention.reason
    assert_verified(model, compiled, ids)


def test_matmuls_of_two_quantized_activations():
    quantizers = {name: mtq.nn.TensorQuantizer(amax=3.0) for name in "ab"}
    model = Function(lambda m, x, y: m.a(x) @ m.b(y).transpose(-1, -2), **quantizers)
    x, y = torch.randn(2, 2, 4, 32, 32)
    compiled = build(model, x, y)
    assert modes(compiled) == ["native"]
    assert feeders(compiled, *network_layers(compiled, "matrix_multiply")) == ["dequantize"] * 2
    torch.testing.assert_close(compiled.simulate(x, y), model(x, y), rtol=1e-5, atol=1e-4)


def test_quantizers_that_never_ran_are_reported():
    model = Function(
        lambda m, x: m.attention(x, x, x)[0], attention=nn.MultiheadAttention(32, 2), spare=nn.Linear(4, 4)
    )
    x = torch.randn(5, 2, 32)
    model = with_modelopt(model, "INT8_DEFAULT", x)
    ran = set()
    for name, module in model.named_modules():
        if isinstance(module, mtq.nn.TensorQuantizer) and module.is_enabled:
            module.register_forward_hook(lambda *_, name=name: ran.add(name))
    model(x)
    idle = {
        name for name, m in model.named_modules() if isinstance(m, mtq.nn.TensorQuantizer) and m.is_enabled
    } - ran
    compiled = build(model, x)
    assert (
        {"spare.input_quantizer", "spare.weight_quantizer"} <= set(compiled.report.unused_quantizers) <= idle
    )
    assert "never ran: " in str(compiled.report)


def test_an_exported_program_is_known_by_its_operators():
    x = torch.randn(4, 256)
    for preset in ("INT8_DEFAULT", "INT4_AWQ", "NVFP4_DEFAULT"):
        model = with_modelopt(mlp(256, 128), preset, x)
        with export_torch_mode():
            program = torch.export.export(model, (x,))
        compiled = build(program, x)
        assert trt_quant.detect(program) == ["modelopt"]
        assert torch.equal(compiled.simulate(x), build(model, x).simulate(x))
        assert [check.name for check in assert_verified(program, compiled, x).layers] == ["0"]


class TestExportContext:
    def watching(self, seen, fail=False):
        def forward(module, x):
            seen.append(is_torch_export_mode())
            if fail and torch.compiler.is_exporting():
                raise ValueError("no export today")
            return module.layer(x)

        return Function(forward, layer=nn.Linear(8, 8))

    def test_it_is_entered_for_modelopt_models_only(self):
        x, seen = torch.randn(2, 8), []
        build(self.watching(seen), x)
        assert seen == [False]
        build(with_modelopt(self.watching(seen), "INT8_DEFAULT", x), x)
        assert seen[-1]
        assert not is_torch_export_mode()

    def test_it_is_left_on_error(self):
        x, seen = torch.randn(2, 8), []
        with pytest.raises(trt_quant.TrtQuantError, match="no export today"):
            build(with_modelopt(self.watching(seen, fail=True), "INT8_DEFAULT", x), x)
        assert seen[-1]
        assert not is_torch_export_mode()


@pytest.mark.parametrize("attributes", [{"narrow_range": True}, {"unsigned": True}, {"num_bits": 6}], ids=str)
def test_other_integer_ranges_stay_native(attributes):
    x = torch.rand(4, 64) if "unsigned" in attributes else torch.randn(4, 64)
    model = with_modelopt(mlp(64, 32), modelopt_config(attributes, {"axis": 0, "narrow_range": True}), x)
    compiled = build(model, x)
    assert modes(compiled) == ["native"]
    torch.testing.assert_close(compiled.simulate(3 * x), model(3 * x))
