"""Attention that is written as matmuls and a softmax gets the fused kernel."""

import pytest
import torch
import transformers
from torch import nn

from tests.helpers.lowering import evaluate, lowered, operators
from tests.helpers.support import Function, assert_verified, build, decibels, mlp, with_modelopt
from tests.helpers.transformers import varying
from trt_quant import TrtQuantWarning

X = torch.randn(2, 16, 64, generator=torch.Generator().manual_seed(0)).half()
# The second row is padded on the left, so its first queries see no key.
HIDDEN = ~((torch.arange(16) >= torch.tensor([0, 5]).view(2, 1, 1, 1)) & torch.ones(16, 16).tril().bool())
LOWEST = torch.finfo(torch.float32).min
ATTENTION = "scaled_dot_product_attention"


def around(attend):
    def forward(self, x, hidden):
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        return attend(query, key, value, hidden)

    return Function(forward, qkv=nn.Linear(64, 192).half())


def scores(query, key):
    return query.float() @ key.float().mT


def weighted(logits, value):
    return logits.softmax(-1).half() @ value


FORMS = {
    "scaled-before": lambda q, k, v, m: weighted(scores(q * 0.5, k), v),
    "scaled-after": lambda q, k, v, m: weighted(scores(q, k) / 3 + m * LOWEST, v),
    "scaled-after-a-bias": lambda q, k, v, m: weighted((scores(q, k) + torch.arange(16.0)) / 3, v),
    "all-in-fp32": lambda q, k, v, m: scores(q, k).softmax(-1) @ v.float(),
    "filled": lambda q, k, v, m: weighted(scores(q, k).masked_fill(m, -1e4), v),
    "bias-and-fill": lambda q, k, v, m: weighted((torch.eye(16) + scores(q, k)).masked_fill(m, -1e9), v),
    "bmm": lambda q, k, v, m: weighted(
        (scores(q.flatten(0, 1), k.flatten(0, 1)).view(2, 2, 16, 16) + m * -1e4).flatten(0, 1),
        v.flatten(0, 1),
    ),
}
LOOKALIKES = {
    "weights-are-read": lambda q, k, v, m: (w := scores(q, k).softmax(-1).half()) @ v + w[..., :1],
    "soft-cap": lambda q, k, v, m: weighted(scores(q, k).tanh(), v),
    "other-axis": lambda q, k, v, m: scores(q, k).softmax(-2).half() @ v,
    "mild-fill": lambda q, k, v, m: weighted(scores(q, k).masked_fill(m, -1.0), v),
    "the-builder-finds-it": lambda q, k, v, m: weighted(q @ k.mT, v),
}


@pytest.mark.parametrize("name", FORMS | LOOKALIKES)
def test_only_what_gains_is_rewritten_and_the_result_stays(name):
    model = around((FORMS | LOOKALIKES)[name])
    graph = lowered(model, X, HIDDEN)
    assert (ATTENTION in operators(graph)) == (name in FORMS)
    assert decibels(model(X, HIDDEN), evaluate(graph, X, HIDDEN)) > 55


def fused(compiled):
    return [kernel.kind for kernel in compiled.report.kernels].count("attention")


@pytest.mark.slow_except("multihead")
@pytest.mark.parametrize("name", ["multihead", "the-builder-finds-it", "bmm"])
def test_it_gets_the_kernel(name):
    if name == "multihead":
        model = Function(
            lambda self, x, hidden: self.layer(x, x, x, key_padding_mask=hidden[:, 0, -1])[0],
            layer=nn.MultiheadAttention(64, 2, batch_first=True).half(),
        )
    else:
        model = around((FORMS | LOOKALIKES)[name])
    compiled = build(model, X, HIDDEN)
    assert fused(compiled) == 1
    assert_verified(model, compiled, X, HIDDEN)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::trt_quant.TrtQuantWarning")
@pytest.mark.parametrize(("dtype", "in_fp8"), [(torch.half, True), (torch.float, True), (torch.half, False)])
def test_a_quantized_model_of_transformers_with_left_padding(dtype, in_fp8):
    model = transformers.AutoModel.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=1, attn_implementation="eager", dtype=dtype
    )
    mask = (torch.arange(32) >= torch.tensor([[0], [5]])).long()
    inputs = {"input_ids": torch.randint(100, 9000, (2, 32)), "attention_mask": mask}
    rules = {"*": {"enable": False}, "*[qkv]_bmm_quantizer": {"num_bits": (4, 3), "axis": None}}
    model = with_modelopt(model.eval(), {"quant_cfg": rules, "algorithm": "max"}, **inputs)
    specs = inputs if in_fp8 else dict.fromkeys(inputs, varying(4, 40))
    compiled = build(model, kwarg_inputs=specs, quantize_attention=in_fp8, enabled_precisions={torch.half})
    (attention,) = (layer for layer in compiled.report.layers if layer.kind == "attention")
    assert (attention.mode, attention.softmax_type) == (("native", "fp8") if in_fp8 else ("emulated", None))
    assert fused(compiled) == 1
    assert_verified(model, compiled, **inputs)


def test_quantize_attention_says_when_it_does_nothing():
    with pytest.warns(TrtQuantWarning, match="quantize_attention=True has no effect"):
        build(mlp(8, 8), torch.ones(2, 8), quantize_attention=True)
