"""Per-token scales must cost no kernel of their own, and leave `verify` its probes."""

import pytest
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from tests.helpers.support import Function, assert_verified, build
from tests.helpers.transformers import varying
from trt_quant.quantization.legacy import quantize_linear_layers


def with_a_skip(self, x):
    return (y := self.norm(x)) + self.layer(y)


@pytest.mark.parametrize(
    ("norm", "forward", "is_fixed"),
    [(LlamaRMSNorm, lambda self, x: self.layer(self.norm(x)), True), (nn.LayerNorm, with_a_skip, False)],
)
def test_the_norm_the_scale_and_the_quantize_are_one_kernel(norm, forward, is_fixed):
    model, x = Function(forward, norm=norm(64), layer=nn.Linear(64, 64)).half(), torch.randn(3, 16, 64).half()
    small = quantize_linear_layers(model, "int8", per_token_inputs=True)
    small.layer.input_quantizer.pre_scale = torch.rand(64) + 0.5
    compiled = build(small, x if is_fixed else varying(3, 16, 64, dtype=torch.half))
    assert [kernel.kind for kernel in compiled.report.kernels[:2]] == ["other", "matmul"]
    checks = assert_verified(small, compiled, x).others
    assert "input" in {check.kind for check in checks}
