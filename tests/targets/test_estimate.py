"""GPUs by name, and the time that is estimated for them."""

import pytest
import torch

import trt_quant
from tests.helpers.fake_gpu import fake_gpu
from tests.helpers.support import build, mlp
from trt_quant import TrtQuantError
from trt_quant.targets.cost import cached_bytes
from trt_quant.targets.gpus import find_gpu
from trt_quant.targets.toolchain import parse_targets
from trt_quant.upstream.toolchain import choose_toolchain

MIB = 2**20


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        # NVIDIA's dense rates, with FP32 accumulation.
        ("T4", {"float32": 8.14, "float16": 65, "int8": 130}),
        ("A100", {"float32": 156, "float16": 312, "int8": 624}),
        ("RTX 3090", {"float32": 35.6, "float16": 71, "int8": 284}),
        ("L4", {"float16": 121, "fp8": 242}),
        ("L40S", {"float32": 183, "float16": 366, "int8": 733, "fp8": 733}),
        ("RTX 4090", {"float32": 82.6, "float16": 165.2, "bfloat16": 165.2, "int8": 660.6, "fp8": 330.3}),
        ("H100", {"float16": 989, "fp8": 1979}),
        ("RTX 5090", {"float16": 209.5, "int8": 838, "fp8": 419, "fp4": 1676}),
    ],
)
def test_rates_are_those_of_the_data_sheets(name, rates):
    assert {kind: find_gpu(name).peak_rate(kind) for kind in rates} == pytest.approx(rates, rel=0.005)


def test_a_target_may_name_a_gpu():
    assert parse_targets(["NVIDIA GeForce RTX 4090", "rtx3060ti, sm120"]) == (86, 89, 120)
    with pytest.raises(TrtQuantError, match="Did you mean 'RTX 4090'"):
        parse_targets("rtx 4091")


def test_a_name_changes_the_estimate_and_no_kernel(tmp_path):
    model, x = mlp(1024, 1024).half(), torch.randn(4096, 1024).half()
    named, plain = (build(model, x, target=target) for target in ("RTX 4090", "sm89"))
    assert (named.report.cost.gpu, named.report.targets) == ("RTX 4090", ["sm89"])
    assert named.report.cost.bytes_moved == plain.report.cost.bytes_moved
    arithmetic = 2 * 4096 * 1024**2 / (0.65 * 165.2e9)
    assert named.report.cost.estimated_ms == pytest.approx(0.003 + arithmetic, rel=1e-3)
    named.save(tmp_path / "m.trtq")
    assert trt_quant.load(tmp_path / "m.trtq").report == named.report


def test_the_local_gpu_counts_where_the_plan_is_for_it():
    with fake_gpu() as gpu:
        gpu.capability = (8, 9)
        here, same, other, named = (choose_toolchain(one)[0].gpu for one in (None, "sm89", "sm86", "L4"))
    assert (here.name, here.bandwidth, here.cache) == ("RTX 4080", pytest.approx(716.8, rel=1e-3), 64)
    assert here.peak_rate("float16") == pytest.approx(97.5, rel=1e-3)
    assert (same, other.name, named.name) == (here, "A10", "L4")


@pytest.mark.parametrize(("weight", "share"), [(1, 1), (4, 1), (7, 0.5), (10, 0)])
def test_the_cache_holds_what_one_kernel_passes_to_the_next(weight, share):
    """An RTX 3090 has 6 MiB. The second kernel touches 2 MiB besides its weight."""
    kernels = [({"x": MIB}, {"y": MIB}), ({"y": MIB, "w": weight * MIB}, {"z": MIB})]
    assert cached_bytes(find_gpu("RTX 3090"), kernels) == [share * MIB] * 2


def test_a_tensor_that_is_evicted_before_its_last_reader_is_written_back():
    kernels = [({}, {"skip": MIB}), ({"skip": MIB}, {}), ({"w": 20 * MIB}, {}), ({"skip": MIB}, {})]
    assert cached_bytes(find_gpu("RTX 3090"), kernels) == [0, MIB, 0, 0]
