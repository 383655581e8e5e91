"""Run with -s to see the figures of docs/quantizing.md."""

import pytest
import torch
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import trt_quant
from tests.helpers import pretrained
from tests.helpers.support import assert_verified, build
from trt_quant.targets import capabilities
from trt_quant.upstream.toolchain import choose_toolchain

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("format", ["int8", "fp8"])
@pytest.mark.parametrize(("name", "operation"), [("resnet18", "convolution"), ("minilm", "matmul")])
def test_nine_tenths_are_native_and_every_pair_fuses(name, operation, format):
    model, inputs = pretrained.load(name), pretrained.inputs(name)
    graph = prepare_pt2e(torch.export.export(model, (), inputs).module(), trt_quant.TensorRTQuantizer(format))
    graph(**inputs)
    graph = convert_pt2e(graph)
    compiled = build(graph, kwarg_inputs=inputs, target="sm89")
    report = compiled.report
    print(f"{name}, {format}, {report.tensorrt}: {report.shares}")
    lacks_kernel = capabilities.missing_kernel(format, operation, choose_toolchain("sm89")[0])
    assert report.shares["emulated" if lacks_kernel else "native"] >= 0.9
    misplaced = {"unfused_qdq", "float_skip", "one_operand", "narrow_layer", "graph_break", "wide_weights"}
    assert not [advice for advice in report.advice if advice.kind in misplaced]
    assert_verified(graph, compiled, **inputs)
