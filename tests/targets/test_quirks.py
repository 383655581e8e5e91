"""Each quirk's symptom shows without its workaround, and not with it.

If the first half fails, the builder no longer needs the workaround: give the quirk its `rtx_fixed_in`.
"""

import pytest
import torch
from torch import nn

from tests.helpers.packing import with_packed_weights
from tests.helpers.support import Function, build, mlp, modelopt_config, with_modelopt
from tests.helpers.transformers import token_ids, transformer, varying
from trt_quant import TrtQuantError
from trt_quant.compiler import pipeline
from trt_quant.formats import INT8, Format, PackedWeight, attach_weight
from trt_quant.ir.custom_ops import CAUSAL_WITHIN, UPDATE_CACHE
from trt_quant.targets.quirks import QUIRKS, SECOND_HAND, Affected, Quirk, quirks_of
from trt_quant.upstream import IS_RTX
from trt_quant.upstream.toolchain import installed_version


def half(*shape):
    return torch.randn(shape).half()


def calibrated(model, recipe, x):
    return with_modelopt(model.half().eval(), recipe, x), x


def weight_only(model, family, x):
    return with_packed_weights(model.half().eval(), family), x


def int8_blocks():
    layer = nn.Linear(256, 256).half().eval()
    attach_weight(layer, PackedWeight.quantize(layer.weight, Format(INT8, (1, 64))))
    return layer, half(4, 256)


def tied():
    model = Function(
        lambda s, ids: s.head(s.table(ids).tanh()), table=nn.Embedding(4090, 512), head=nn.Linear(512, 4090)
    )
    model.head.weight = model.table.weight
    return weight_only(model, "int8", torch.randint(99, (8,)))


def joined_heads():
    return transformer("gpt2", attn_implementation="eager"), token_ids(1, 16)


def fp8_meets_int8():
    config = modelopt_config({"num_bits": (4, 3)}, {"num_bits": 8, "axis": 0})
    return calibrated(mlp(256, 256), config, half(8, 256))


def single_head():
    def attend(self, x):
        q, k, v = (part.reshape(2, 5, 1, 24) for part in self.qkv(x).chunk(3, -1))
        scores = torch.einsum("bihd,bjhd->bhij", q, k) * 0.2 + x[0, :, 0]
        return self.out(torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), v).reshape(10, 24))

    return Function(attend, qkv=nn.Linear(24, 72), out=nn.Linear(24, 24)).half(), half(2, 5, 24)


def shared_query():
    def attend(_, x):
        return [nn.functional.scaled_dot_product_attention(x, key, x) for key in (x + 1, x + 2)]

    return Function(attend), torch.randn(2, 2, 5, 8)


def int8_constant():
    model = Function(lambda self, x: self.table[x])
    model.register_buffer("table", torch.arange(-8, 8, dtype=torch.int8))
    return model, torch.randint(16, (4,))


def over_a_cache(queries, slots):
    def attend(_, query, keys, values):
        starts, new = torch.zeros(2, dtype=torch.int32), query[:, :2]
        caches = [UPDATE_CACHE(cache, new, starts) for cache in (keys, values)]
        mask = CAUSAL_WITHIN(torch.arange(slots) <= query[:, :1, :, :1], None)
        attended = nn.functional.scaled_dot_product_attention(query.sin(), *caches, mask, enable_gqa=True)
        return attended.cos(), *caches

    return Function(attend), [half(2, 8, queries, 64), half(2, 2, slots, 64), half(2, 2, slots, 64)]


def scratch_of(caches, slots):
    """Whether the scratch memory holds at least this many copies of both caches."""
    return lambda report: report.cost.scratch_bytes >= caches * 2 * 2 * 2 * slots * 64 * 2


def fails(report):
    return report is None


def dequantizes_apart(report):
    return any(kernel.kind == "dequantize" for kernel in report.kernels)


def writes_fp32(report):
    return any(kernel.output_types == ["float32"] for kernel in report.kernels)


def larger_than(size):
    return lambda report: report.plan_bytes > size


CASES = {
    Quirk.INT8_CONVOLUTION: (
        fails,
        lambda: calibrated(nn.Conv2d(32, 32, 3), "INT8_DEFAULT", half(1, 32, 8, 8)),
    ),
    Quirk.BF16_DECONVOLUTION: (
        fails,
        lambda: (nn.ConvTranspose2d(16, 16, 2, 2).bfloat16().eval(), half(2, 16, 9, 7).bfloat16()),
    ),
    Quirk.LOOKS_THROUGH_PRODUCTS: (
        fails,
        fp8_meets_int8,
    ),
    Quirk.SLICED_PROJECTION: (fails, lambda: (transformer("gpt2"), token_ids(2, 32))),
    Quirk.JOINED_HEADS: (fails, joined_heads),
    Quirk.SINGLE_HEAD: (fails, single_head),
    Quirk.SHARED_QUERY: (fails, shared_query),
    Quirk.INT8_CONSTANT: (fails, int8_constant),
    Quirk.DECIDED_LOGIC: (
        fails,
        lambda: (Function(lambda _, x: torch.where((x > 0) | True, x, 0)), torch.randn(4, 8)),
    ),
    Quirk.FP32_RESULT: (writes_fp32, lambda: calibrated(mlp(64, 64), "INT8_DEFAULT", half(8, 64))),
    Quirk.FOLDED_RESHAPES: (
        dequantizes_apart,
        lambda: weight_only(mlp(256, 256), "int8", varying(2, 8, 256, dtype=torch.half)),
    ),
    Quirk.SINGLE_ROW: (
        dequantizes_apart,
        lambda: weight_only(nn.Linear(1024, 2048, bias=False), "int8", half(1, 1024)),
    ),
    Quirk.ODD_OUTPUTS: (dequantizes_apart, lambda: weight_only(mlp(256, 1001), "int8", half(8, 256))),
    Quirk.ODD_INPUTS: (dequantizes_apart, lambda: weight_only(mlp(1001, 256), "int8", half(8, 1001))),
    Quirk.SINGLE_BLOCK: (dequantizes_apart, lambda: weight_only(mlp(128, 256), "int4", half(8, 128))),
    Quirk.INT8_BLOCKS: (dequantizes_apart, int8_blocks),
    Quirk.REPEATED_CACHE: (scratch_of(2, 4096), lambda: over_a_cache(16, 4096)),
    Quirk.TRANSPOSED_CACHE: (scratch_of(1, 32768), lambda: over_a_cache(2, 32768)),
    Quirk.SINGLE_QUERY: (
        lambda report: "attention" not in {kernel.kind for kernel in report.kernels},
        lambda: over_a_cache(1, 32768),
    ),
    # Halfway between the bytes with the workaround and those without.
    Quirk.FOLDED_FP8: (larger_than(1.5 * 2**21), lambda: weight_only(mlp(1024, 2048), "fp8", half(8, 1024))),
    Quirk.COPIED_TABLE: (larger_than(1.6 * 2**21), tied),
    Quirk.SCALES_IN_SOURCE: (
        larger_than(1e6),
        lambda: calibrated(mlp(*[64] * 12), "INT8_DEFAULT", half(8, 64)),
    ),
    Quirk.FOLDED_E8M0: (
        larger_than(5e6),
        lambda: calibrated(mlp(2048, 4096), "MXFP4_DEFAULT", half(8, 2048)),
    ),
}


@pytest.mark.forks
@pytest.mark.slow_except("INT8_CONVOLUTION", "JOINED_HEADS", "DECIDED_LOGIC", "ODD_OUTPUTS", "COPIED_TABLE")
@pytest.mark.parametrize(
    "quirk", [one for one in Quirk if one not in SECOND_HAND], ids=lambda quirk: quirk.name
)
def test_the_builder_needs_the_workaround(quirk, monkeypatch):
    if not IS_RTX or quirk not in quirks_of(IS_RTX, installed_version()):
        pytest.skip("this builder is not known to have the quirk")
    has_symptom, make = CASES[quirk]
    model, x = make()
    monkeypatch.setattr(pipeline, "SAFER_FORMS", ())
    monkeypatch.setattr(pipeline, "find_culprit", lambda *_: None)

    def report():
        try:
            return build(model, *(x if isinstance(x, list) else [x]), require_full_compilation=True).report
        except TrtQuantError:
            return None

    good = report()
    monkeypatch.setitem(QUIRKS, quirk, Affected(rtx_fixed_in=(0, 0)))
    bad = report()
    assert good is not None
    assert not has_symptom(good)
    assert has_symptom(bad)


def test_standard_tensorrt_gets_only_what_avoids_a_failure():
    assert all(CASES[quirk][0] is fails for quirk in quirks_of(False, (11, 1)) - SECOND_HAND.keys())
    assert quirks_of(True, (1, 6)) - quirks_of(True, (1, 7)) == {Quirk.INT8_CONVOLUTION, Quirk.FOLDED_FP8}
