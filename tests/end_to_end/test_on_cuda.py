"""A model on CUDA gives the network that it gives on the CPU. Fake tensors stand in for the GPU's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trt_quant
from tests.end_to_end.test_operators import IN_PYTORCH, IN_THE_ENGINE, SPECS
from tests.helpers.fake_cuda import on_fake_cuda
from tests.helpers.lowering import Converted, export_of
from tests.helpers.recipes import CASES, varying_case
from tests.helpers.support import Function, assert_simulates, assert_verified, build, decibels, mlp
from tests.helpers.transformers import token_ids, transformer
from trt_quant.api.compiled import artifact_of
from trt_quant.common.gpu import device_of, offloaded
from trt_quant.compiler.export.examples import make_examples
from trt_quant.runtime.program import TorchCall

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the gpu tests use real CUDA tensors")


def assert_same_networks(model, *inputs, **options):
    on_cpu = Converted(export_of(model, *inputs, **options))
    with on_fake_cuda():
        on_cuda = Converted(export_of(model, *inputs, **options))
    assert (on_cuda.modes, on_cuda.in_pytorch) == (on_cpu.modes, on_cpu.in_pytorch)
    for ours, theirs in zip(on_cuda.networks, on_cpu.networks, strict=True):
        assert [layer.kind for layer in ours.layers] == [layer.kind for layer in theirs.layers]
        torch.testing.assert_close(ours.to_state()[1], theirs.to_state()[1], rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow_except(
    "modelopt-INT8_DEFAULT",
    "modelopt-INT4_BLOCKWISE_WEIGHT_ONLY",
    "modelopt-MXFP4_DEFAULT",
    "torchao-fp8-weight-only",
    "torchao-intx4-asymmetric",
    "torchao-mxfp4",
)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_recipe(case):
    model, x, shapes = varying_case(case)
    assert_same_networks(model, x, dynamic_shapes=shapes)


@pytest.mark.slow_except(
    "in-place",
    "unbind",
    "log-softmax-of-far-values",
    "squeeze-all",
    "average-pool-idle-ceil",
    "attention",
    "attention-infinite-rows",
    "casts",
    "data-dependent",
)
@pytest.mark.parametrize("name", IN_THE_ENGINE | IN_PYTORCH)
def test_every_operator_case(name):
    function = (IN_THE_ENGINE | IN_PYTORCH)[name]
    assert_same_networks(Function(lambda _, x: function(x)), SPECS["dynamic"])


def in_place_after_batch_norm(self, x):
    y = self.norm(x)
    y[:, 0].add_(1)
    return y


MODELS = {
    "LSTMCell": lambda: (nn.LSTMCell(8, 8), torch.randn(3, 8)),
    "GRUCell": lambda: (nn.GRUCell(8, 8), torch.randn(3, 8)),
    "LSTM": lambda: (nn.LSTM(8, 8), torch.randn(3, 2, 8)),
    "empty_like": lambda: (Function(lambda _, x: torch.empty_like(x).fill_(2) * x), torch.randn(3, 8)),
    "retraced": lambda: (
        Function(in_place_after_batch_norm, norm=nn.BatchNorm2d(4)),
        torch.randn(2, 4, 3, 3),
    ),
    "positions": lambda: (Function(lambda _, x: x + torch.arange(8, device=x.device)), torch.randn(3, 8)),
    "branches": lambda: (
        Function(lambda _, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))),
        torch.randn(3),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_layers_for_which_cuda_has_kernels_of_its_own(name):
    model, x = MODELS[name]()
    with on_fake_cuda():
        compiled = build(model.eval(), x, require_full_compilation=name != "branches")
    assert_simulates(model, compiled, x)


def test_a_language_model():
    assert_same_networks(transformer("qwen2"), token_ids(2, 8))


def test_a_scalar_on_the_cpu_as_the_last_input():
    model, x, gain = (
        Function(lambda self, x, gain: self.layer(x) * gain, layer=nn.Linear(8, 8)),
        torch.randn(2, 3, 8),
        torch.tensor(3.0),
    )
    with on_fake_cuda(stays_on_cpu=lambda tensor: tensor.dim() == 0):
        compiled = build(model, x, gain, require_full_compilation=True)
    assert_simulates(model, compiled, x, gain)


def test_a_part_of_the_model_on_the_cpu():
    model = Function(
        lambda self, x: self.b(self.a(x).cpu()).to(x.device) + x,
        a=nn.Linear(8, 5),
        b=nn.Linear(5, 8, bias=False),
    )
    x = torch.randn(2, 3, 8)
    with on_fake_cuda(stays_on_cpu=lambda tensor: tensor.shape == (8, 5)):
        compiled = build(model, x, require_full_compilation=True)
    assert_simulates(model, compiled, x)


@torch.library.custom_op("tests_on_cuda::through_numpy", mutates_args=())
def through_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * 2)


@torch.library.custom_op("tests_on_cuda::cpu_only", mutates_args=(), device_types="cpu")
def cpu_only(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x + 1, x * 2


through_numpy.register_fake(torch.empty_like)
cpu_only.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))


def calls_of(compiled):
    steps = [step for step in artifact_of(compiled).main.body.steps if isinstance(step, TorchCall)]
    return [
        (str(step.operator).split(".")[1], *step.args[1:])
        for step in steps
        if hasattr(step.operator, "namespace")
    ]


def test_an_operator_that_the_model_runs_on_the_cpu_gets_cpu_tensors(tmp_path):
    model, x = Function(lambda _, x: through_numpy(x.sin().cpu()).to(x.device).cos()), torch.randn(2, 8)
    with on_fake_cuda():
        compiled = build(model, x)
    compiled.save(tmp_path / "m.trtq", simulator=True)
    compiled = trt_quant.load(tmp_path / "m.trtq")
    assert calls_of(compiled) == [("transfer", None), ("through_numpy",), ("transfer", torch.device("cpu"))]
    assert_simulates(model, compiled, x)


def test_so_does_one_with_no_cuda_kernel():
    model, x = Function(lambda _, x: torch.mul(*cpu_only(x.sin()))), torch.randn(2, 8)
    compiled = build(model, x)
    assert [call[0] for call in calls_of(compiled)] == ["transfer", "cpu_only", "transfer", "transfer"]
    assert_simulates(model, compiled, x)


def test_examples_go_where_the_model_is_but_scalars_stay():
    examples = make_examples(
        nn.Bilinear(2, 2, 2, device="meta"), [torch.ones(3, 2), torch.ones(())], None, None
    )
    assert [example.device.type for example in examples.args] == ["meta", "cpu"]


def test_a_packed_model_with_no_parameters_has_a_device():
    model = nn.Module()
    model.register_buffer("codes", torch.ones(2, device="meta"))
    model.register_buffer("count", torch.ones(()))
    assert device_of(model) == torch.device("meta")


@pytest.fixture
def cuda_autocast():
    """With no GPU, ``torch.autocast("cuda")`` turns itself off."""
    torch.set_autocast_enabled("cuda", True)
    yield
    torch.set_autocast_enabled("cuda", False)


def test_the_callers_cuda_autocast_does_not_reach_the_engine(cuda_autocast):
    model, x = mlp(16, 16, 16), torch.randn(2, 3, 16)
    with on_fake_cuda():
        compiled = build(model, x)
    assert torch.is_autocast_enabled("cuda")
    assert_simulates(model, compiled, x)


def test_the_models_own_cuda_autocast_does(monkeypatch):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.float16):
            return self.layer(x)

    model, x = Function(forward, layer=nn.Linear(16, 16)), torch.randn(2, 3, 16)
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    with on_fake_cuda():
        compiled = build(model, x, require_full_compilation=True)
    assert compiled.simulate(x).dtype == torch.float16
    assert (
        decibels(F.linear(x.half(), model.layer.weight.half(), model.layer.bias.half()), compiled.simulate(x))
        > 55
    )


@pytest.mark.parametrize("newer_switches", [False, True])
def test_verify_runs_the_model_without_tf32_or_autocast(newer_switches, cuda_autocast, request):
    cudnn, matmul, seen = torch.backends.cudnn, torch.backends.cuda.matmul, set()

    def note(*_):
        seen.add(
            (
                cudnn.allow_tf32,
                matmul.allow_tf32,
                cudnn.conv.fp32_precision,
                torch.is_autocast_enabled("cuda"),
            )
        )

    model, x = nn.Conv2d(4, 4, 3).eval(), torch.randn(1, 4, 8, 8)
    compiled = build(model, x)
    model.register_forward_hook(note)
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", "none"))
    request.addfinalizer(lambda: setattr(matmul, "allow_tf32", False))
    setattr(matmul, *(("fp32_precision", "tf32") if newer_switches else ("allow_tf32", True)))
    assert_verified(model, compiled, x)
    assert seen == {(False, False, "ieee", False)}
    assert (cudnn.allow_tf32, matmul.fp32_precision) == (True, "tf32")
    assert matmul.allow_fp16_reduced_precision_reduction


def test_offloading_frees_memory_and_brings_back_the_same_tensors():
    (case,) = [case for case in CASES if case.name == "torchao-int8-weight-only"]
    model, x, _ = varying_case(case)
    expected, view = model(x), model[0].bias[1:]
    with pytest.raises(KeyboardInterrupt), offloaded(model.parameters()):  # noqa: PT012
        assert model[0].weight.qdata.untyped_storage().nbytes() == view.untyped_storage().nbytes() == 0
        raise KeyboardInterrupt
    assert torch.equal(model(x), expected)
    assert torch.equal(view, model[0].bias[1:])
