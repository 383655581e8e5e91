import math

import pytest
import torch
import torch.nn.functional as F

import trt_quant
from tests.compiler.passes.normalizing.graphs import evaluate, only, operators, rewritten
from trt_quant.compiler.passes.normalizing.pooling import rewrite_pooling
from trt_quant.compiler.passes.normalizing.sizes import round_in_integers
from trt_quant.compiler.passes.normalizing.unsupported import remove_empty_tensors, truncate_double
from trt_quant.compiler.passes.normalizing.views import absorb_transposes, gather_strided_views
from trt_quant.ir.folding import fold_constants
from trt_quant.ir.graph import fake_of, named_arguments


def test_an_in_place_operator_on_a_private_tensor_becomes_a_plain_one():
    graph = rewritten(lambda _, x: (x + 1).relu_(), torch.randn(3))
    assert only(graph, "relu").target is torch.ops.aten.relu.default


def test_attention_is_compiled_without_its_dropout():
    def function(_, x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * torch.compiler.is_exporting())

    with pytest.warns(trt_quant.TrtQuantWarning, match="as in eval mode"):
        graph = rewritten(function, torch.randn(1, 2, 3, 4))
    assert named_arguments(only(graph, "scaled_dot_product_attention"))["dropout_p"] == 0


def test_constants_are_folded_but_random_numbers_are_not():
    def function(m, x):
        return x + m.weight.exp().sum() + torch.rand(3) * 0

    graph = rewritten(function, torch.randn(3), fold_constants, weight=torch.randn(3))
    assert operators(graph) == ["add", "rand", "mul", "add"]


def test_only_a_weights_transpose_is_absorbed():
    function, x = lambda m, x: x @ m.weight.T @ x.T, torch.randn(2, 3)
    graph = rewritten(function, x, absorb_transposes, weight=torch.randn(3, 3))
    assert operators(graph) == ["linear", "numpy_T", "matmul"]


def test_an_empty_part_leaves_its_type_behind():
    def function(_, x):
        return torch.cat([x.long(), x[:, 3:]], 1)

    graph = rewritten(function, torch.randn(2, 3), remove_empty_tensors)
    assert {"cat", "slice"}.isdisjoint(operators(graph))


def test_fp64_is_left_only_at_the_ends():
    graph = rewritten(lambda _, x: x * 2 + 1, torch.arange(3.0).double(), truncate_double)
    assert [fake_of(node).dtype for node in graph.calls()] == [*[torch.float32] * 3, torch.float64]


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        (lambda x: F.max_pool2d(x, 2, ceil_mode=True), ["constant_pad_nd", "max_pool2d"]),
        (lambda x: F.max_pool2d(x, 2, return_indices=True)[0], ["max_pool2d"]),
        (lambda x: F.adaptive_avg_pool2d(x, (1, 5)), ["adaptive_avg_pool2d"]),
    ],
    ids=["ceil_mode", "unused indices", "even windows"],
)
def test_pooling(pool, expected):
    assert operators(rewritten(lambda _, x: pool(x), torch.randn(1, 2, 5, 5), rewrite_pooling)) == expected


def test_uneven_windows_become_means_of_slices():
    graph = rewritten(lambda _, x: F.adaptive_avg_pool2d(x, (2, 3)), torch.randn(1, 2, 5, 5), rewrite_pooling)
    assert operators(graph).count("mean") == 2 + 3


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[1:],
        lambda x: x.T * 2,
        lambda x: x.T.contiguous(),
        lambda x: x.split(2)[1],
    ],
    ids=["input", "transposed", "offset", "transposed result", "copy", "part"],
)
def test_as_strided_reads_the_memory_that_torch_does(view):
    graph = rewritten(
        lambda _, x: view(x).as_strided((2, 3), (1, 2)), torch.randn(4, 5), gather_strided_views
    )
    assert "as_strided" not in operators(graph)


@pytest.mark.parametrize(
    ("rounded", "becomes_integers"),
    [
        (lambda n: math.ceil(n / 7), True),
        (lambda n: math.floor((n - 3) / 5 + 1), True),
        (lambda n: torch.sym_int(n * 0.75), True),
        (lambda n: torch.sym_int((9 - n) / 2), True),
        (lambda n: torch.sym_int(n * 0.7), False),
        (lambda n: math.floor(n / 49 * 49), False),
    ],
    ids=["ceil", "floor", "dyadic factor", "negative", "decimal factor", "rounded twice"],
)
def test_rounded_sizes(rounded, becomes_integers):
    graph = rewritten(lambda _, x: x + rounded(x.shape[0]), torch.zeros(8), round_in_integers, varying=[0])
    assert any(isinstance(fake_of(node), torch.SymFloat) for node in graph.calls()) != becomes_integers
    for size in range(1, 65):
        assert evaluate(graph, torch.zeros(size))[0][0] == rounded(size)
