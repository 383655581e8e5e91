"""Each of NVIDIA's rules finds a network that breaks it. The networks are real ones, changed afterwards."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers.lowering import Converted, export_of
from tests.helpers.support import Function, mlp, with_modelopt
from trt_quant.compiler.building import describe_violations
from trt_quant.formats import FP8, Format, InputQuantizer
from trt_quant.simulator.network import TensorType
from trt_quant.targets.rules import RULES, find_violations


def linear(preset):
    x = torch.randn(4, 256).half()
    return Converted(export_of(with_modelopt(mlp(256, 64, dtype=x.dtype), preset, x), x), 100).networks[0]


def attention():
    rounding = InputQuantizer(Format(FP8), scale=torch.tensor(0.01))
    model = Function(
        lambda s, x, mask: F.scaled_dot_product_attention(*[s.rounding(x)] * 3, mask), rounding=rounding
    )
    inputs = torch.randn(1, 2, 32, 32).half(), torch.randn(32, 32).half()
    return Converted(export_of(model, *inputs), 90, quantize_attention=True).networks[0]


def gather():
    model, shapes = (
        Function(lambda _, x: x[torch.tensor([1, 0])]),
        (({0: torch.export.Dim("n", min=2, max=9)},),),
    )
    return Converted(export_of(model, torch.randn(4, 8), dynamic_shapes=shapes), 90).networks[0]


def last(network, kind):
    return [layer for layer in network.layers if layer.kind == kind][-1]


def restate(kind, index, **changes):
    def change(network):
        name = last(network, kind).inputs[index]
        network.tensors[name] = TensorType(**network.tensors[name]._asdict() | changes)

    return change


def rewire(kind, index):
    def change(network):
        last(network, kind).inputs[index] = network.inputs[0]

    return change


def set_attribute(kind, **attributes):
    return lambda network: last(network, kind).attributes.update(attributes)


def with_a_constant(kind, index, value):
    def change(network):
        constant = next(
            layer
            for layer in network.layers
            if layer.kind == "constant" and layer.outputs[0] != last(network, kind).inputs[0]
        )
        constant.attributes["weights"] = torch.tensor(value)
        last(network, kind).inputs[index] = constant.outputs[0]

    return change


def int4():
    return linear("INT4_BLOCKWISE_WEIGHT_ONLY")


def int8():
    return linear("INT8_DEFAULT")


def nvfp4():
    return linear("NVFP4_DEFAULT")


BREAKS = {
    "constant_scale": (int8, rewire("quantize", 1)),
    "positive_scale": (int8, with_a_constant("quantize", 1, 0.0)),
    "symmetric_tensor": (int8, restate("quantize", 0, shape=())),
    "scale_type": (int8, restate("quantize", 1, dtype="bfloat16")),
    "activation_scales": (int8, restate("quantize", 1, shape=(4,))),
    "block_axis": (int4, restate("dequantize", 1, shape=(1, 2))),
    "int4_blocks": (int4, restate("dequantize", 1, shape=(64, 8))),
    "eight_bit_blocks": (int8, restate("dequantize", 1, shape=(64, 2))),
    "fp4_blocks": (nvfp4, restate("dequantize", 1, shape=(64, 8))),
    "weight_only": (int8, rewire("matrix_multiply", 0)),
    "dynamic_format": (nvfp4, set_attribute("dynamic_quantize", block_size=32)),
    "dynamic_operands": (nvfp4, restate("dynamic_quantize", 0, shape=(1, 1, 4, 256))),
    "gather_indices": (gather, with_a_constant("gather", 1, [-1, 0])),
    "attention_operands": (attention, restate("attention", 1, dtype="float32")),
    "attention_mask": (attention, set_attribute("attention", causal_kind="upper_left")),
    "attention_quantization": (attention, rewire("attention", 2)),
}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_a_rule_passes_a_sound_network_and_finds_a_broken_one(rule):
    make, change = BREAKS[rule.name]
    network = make()
    assert find_violations(network) == []
    change(network)
    assert rule in [violation.rule for violation in find_violations(network)]
    assert rule.source.startswith(("https://docs.nvidia.com/", "https://github.com/NVIDIA/"))


def test_the_warning_names_the_modules_and_the_remedy():
    (rule,) = [rule for rule in RULES if rule.name == "int4_blocks"]
    text = describe_violations((rule, name) for name in "aabcde")
    assert (
        text
        == f"a, b, c and 2 more: NVIDIA documents that {rule.statement}. Quantize in blocks of 64 or 128."
    )
