"""Each fault is put into the network that the builder got, as a wrong converter would."""

import json

import pytest
import torch
from torch import nn

import trt_quant
from tests.helpers.support import DTYPES, Function, assert_verified, build, mlp, with_modelopt
from trt_quant.api.compiled import artifact_of
from trt_quant.simulator import Network
from trt_quant.verification.sizes import Resizer


def operands_of_second_layer(network):
    matmul = [layer for layer in network.layers if layer.kind == "matrix_multiply"][1]
    return matmul, *(network.producer(name) for name in matmul.inputs)


def wrong_scale(network):
    _, _, weight = operands_of_second_layer(network)
    attributes = network.producer(weight.inputs[1]).attributes
    attributes["weights"] = attributes["weights"] * 1.05


def wrong_axis(network):
    _, _, weight = operands_of_second_layer(network)
    if network.tensors[weight.inputs[1]].shape:
        weight.attributes["axis"] = 1
    else:
        # A 16-bit layer applies its channels' scales to the result, so there the weight itself is turned.
        attributes = network.producer(weight.inputs[0]).attributes
        attributes["weights"] = attributes["weights"].reshape(64, 64).t().reshape(attributes["weights"].shape)


def dropped_pair(network):
    matmul, _, _ = operands_of_second_layer(network)
    relu = next(layer for layer in network.layers if layer.kind == "activation")
    matmul.inputs[0] = relu.outputs[0]


def wrong_activation_function(network):
    next(layer for layer in network.layers if layer.kind == "activation").attributes["op"] = "tanh"


def compiled_mlp(dtype):
    x = torch.randn(16, 64, dtype=dtype)
    model = with_modelopt(mlp(64, 64, 64, 64, dtype=dtype), "INT8_DEFAULT", x)
    return model, build(model, x), x


@pytest.mark.slow_except(
    "wrong_scale-float32", "wrong_axis-float32", "dropped_pair-float32", "wrong_activation_function-float32"
)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fault", [wrong_scale, wrong_axis, dropped_pair, wrong_activation_function])
def test_it_fails_and_names_only_the_faulty_layer(fault, dtype):
    model, compiled, x = compiled_mlp(dtype)
    assert trt_quant.verify(model, compiled, [x]).passed
    (engine,) = compiled.engines
    fault(engine.network)
    engine.network = Network.from_state(*engine.network.to_state())
    verification = trt_quant.verify(model, compiled, [x])
    assert not verification.passed
    assert [check.name.split(".")[0] for check in verification.failures] == ["2"]
    assert "Verification failed at 2" in str(verification)


@pytest.mark.parametrize("change", ["amax", "disabled"])
def test_it_holds_the_engine_against_the_model_that_it_is_given(change):
    model, compiled, x = compiled_mlp(torch.float32)
    if change == "amax":
        model[4].input_quantizer.amax *= 1.01
    else:
        model[4].weight_quantizer.disable()
    verification = trt_quant.verify(model, compiled, [x])
    assert [layer["passed"] for layer in json.loads(json.dumps(verification.to_dict()))["layers"]] == [
        True,
        True,
        False,
    ]


def test_a_result_that_is_not_a_number_fails():
    model, compiled, x = compiled_mlp(torch.float32)
    model[0].bias.data[0] = float("nan")
    assert trt_quant.verify(model, compiled, [x]).failures[0].name == "0"


def test_layers_that_the_model_lacks_are_not_passed_over_in_silence():
    model, compiled, x = compiled_mlp(torch.float32)
    with pytest.warns(trt_quant.TrtQuantWarning, match="did not run 3 of the engine's layers, such as 0"):
        verification = trt_quant.verify(torch.nn.Sequential(model), compiled, [x])
    assert [check.name for check in verification.failures] == ["0", "2", "4"]
    assert "not checked" in str(verification)


def failures_against(other, function, *inputs, **members):
    """Compile one function, and verify it against another."""
    compiled = build(Function(function, **members), *inputs)
    assert_verified(Function(function, **members), compiled, *inputs)
    return trt_quant.verify(Function(other, **members), compiled, inputs).failures


def test_one_integer_that_is_off_by_one_fails():
    ids = torch.arange(2**40, 2**40 + 4096)
    (failure,) = failures_against(lambda m, x: x + (x == 2**40 + 7), lambda m, x: x + 0, ids)
    assert failure.problem == "1 of 4096 integers differ"


def test_outputs_are_matched_by_key():
    x, function = torch.randn(4, 8), lambda m, x: {"a": x + 1, "b": x * 2}
    assert not failures_against(lambda m, x: {"b": x * 2, "a": x + 1}, function, x)
    swapped = failures_against(lambda m, x: {"b": x + 1, "a": x * 2}, function, x)
    assert [check.name for check in swapped] == ["output['a']", "output['b']"]
    (renamed,) = failures_against(lambda m, x: {"a": x + 1, "c": x * 2}, function, x)
    assert renamed.problem == "the model has no such output"


def test_inputs_that_are_all_nan_prove_nothing():
    model, x = mlp(8, 8), torch.randn(2, 8)
    assert (
        "every value is NaN" in trt_quant.verify(model, build(model, x), [x * torch.nan]).failures[0].problem
    )


def test_a_result_that_only_pytorch_computes_is_judged_by_its_type():
    x = torch.randn(64, 8).half()
    compiled = build(Function(lambda m, x: x.lgamma()), x)
    assert not compiled.engines
    assert assert_verified(Function(lambda m, x: x.lgamma()), compiled, x).others[0].required_db == 55


@pytest.mark.parametrize(("size", "shapes"), [(1, "[1, 2, 8]"), (3, "[3, 5, 8]"), (6, "[6, 9, 8]")])
def test_the_min_the_max_and_an_odd_size_are_tried(size, shapes):
    layer, x = nn.Linear(8, 8), torch.randn(2, 4, 8)
    model = Function(lambda m, x: m.layer(x), layer=layer)
    compiled = build(model, trt_quant.Input(min_shape=(1, 2, 8), max_shape=(6, 9, 8)))
    assert len(assert_verified(model, compiled, x).other_shapes) == 3
    branching = Function(lambda m, x: m.layer(x) * (2 if len(x) == size else 1), layer=layer)
    (failure,) = trt_quant.verify(branching, compiled, [x]).failures
    assert f"{shapes}: the agreement is too low" in failure.problem


def test_a_size_at_which_the_model_rejects_the_values_is_listed_as_not_tried():
    model, x, index = Function(lambda m, x, index: x[index]), torch.randn(4, 8), torch.tensor([3, 0])
    compiled = build(model, trt_quant.Input(min_shape=(2, 8), max_shape=(7, 8)), index)
    verification = assert_verified(model, compiled, x, index)
    assert [text.split(":")[0][-6:] for text in verification.skipped_shapes] == ["[2, 8]", "[3, 8]"]
    assert "Not tried" in str(verification)


def test_a_max_that_is_too_large_is_cut_down_and_said_to_be():
    signature = artifact_of(
        build(mlp(8, 8), trt_quant.Input(min_shape=(1, 8), max_shape=(10**6, 8)))
    ).main.signature
    tried, too_large = Resizer(signature, [torch.ones(2, 8)], recorded_values=2**11).plan()
    assert [[*sizes.values()] for sizes in (*tried, *too_large)] == [[1], [3], [2**17], [10**6]]


def test_layers_that_share_a_module_get_unique_names():
    model = Function(lambda m, x: m.last(m.twice(m.twice(x))), twice=nn.Linear(8, 8), last=nn.Linear(8, 8))
    verification = assert_verified(model, build(model, x := torch.randn(2, 3, 8)), x)
    assert [check.name for check in verification.layers] == ["twice#1", "twice#2", "last"]


class FusedBlock(nn.Module):
    """As in a fused YOLO: all blocks share one activation, and `forward` is a bound method."""

    def __init__(self, activation):
        super().__init__()
        self.conv, self.activation, self.forward = nn.Conv2d(4, 4, 1), activation, self.fused

    def fused(self, x):
        return self.activation(self.conv(x))


def test_layers_keep_their_paths_beside_a_shared_module():
    activation, x = nn.SiLU(), torch.randn(1, 4, 3, 3)
    model = nn.Sequential(FusedBlock(activation), FusedBlock(activation)).eval()
    compiled = build(model, x)
    for layers in (compiled.report.layers, assert_verified(model, compiled, x).layers):
        assert [layer.name for layer in layers] == ["0.conv", "1.conv"]


def test_layers_with_no_value_of_their_own_are_named_and_still_checked():
    model, x = Function(lambda m, x: m.cell(x)[0], cell=nn.LSTMCell(8, 8)), torch.randn(2, 8)
    verification = assert_verified(model, compiled := build(model, x), x)
    assert verification.indirect == ["cell"]
    assert "only through the values that follow them: cell" in str(verification)
    model.cell.weight_ih.data *= 1.01
    assert not trt_quant.verify(model, compiled, [x])


def test_a_model_that_runs_other_layers_while_it_is_exported():
    def forward(m, x):
        y = m.first(x)
        y = (
            (y @ m.a) @ m.b
            if torch.compiler.is_exporting()
            else (y[..., None] * (m.a @ m.b)).sum(-2) * m.gain
        )
        return m.last(y)

    parts = {
        "first": nn.Linear(8, 8),
        "last": nn.Linear(8, 8),
        "a": torch.randn(8, 4),
        "b": torch.randn(4, 8),
    }
    model, x = Function(forward, gain=1, **parts), torch.randn(2, 3, 8)
    compiled = build(model, x)
    assert len(assert_verified(model, compiled, x).layers) == 4
    model.gain = 2
    assert [check.name for check in trt_quant.verify(model, compiled, [x]).failures] == ["last"]
