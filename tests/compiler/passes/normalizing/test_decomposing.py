import functools

import pytest
import torch
import torch.nn.functional as F

from tests.compiler.passes.normalizing.graphs import evaluate, only, operators, rewritten
from tests.helpers.lowering import Converted, export_of
from tests.helpers.support import Function
from trt_quant.compiler.options import Options
from trt_quant.compiler.passes.normalizing.decomposing import decompose, decompose_unsupported, simplify
from trt_quant.ir.graph import fake_of


def decomposing(**settings):
    settings = Options.parse("sm120", False, **settings).upstream
    return [functools.partial(rewrite, settings=settings) for rewrite in (decompose, decompose_unsupported)]


def test_copies_go_and_views_become_reshapes():
    graph = rewritten(lambda _, x: x.clone().view(-1).detach().sin(), torch.randn(2, 3), simplify)
    assert operators(graph) == ["reshape", "sin"]


def test_an_operator_that_the_user_excludes_stays_whole():
    function, x = lambda _, x: F.silu(x), torch.randn(3)
    assert operators(rewritten(function, x, *decomposing())) == ["sigmoid", "mul"]
    excluding = decomposing(torch_executed_ops={"torch.ops.aten.silu.default"})
    assert operators(rewritten(function, x, *excluding)) == ["silu"]


def test_an_operator_stays_whole_if_its_parts_would_not_convert_either():
    graph = rewritten(lambda _, x: torch.isin(x, x + 1, assume_unique=True), torch.arange(30), *decomposing())
    assert operators(graph) == ["add", "isin"]


def test_a_decomposition_that_changes_the_shape_is_not_used():
    target = torch.tensor([1, 0, -1])
    loss = rewritten(
        lambda _, x: F.multilabel_margin_loss(x, target, reduction="none"), torch.randn(3), *decomposing()
    )
    assert operators(loss) == ["multilabel_margin_loss"]


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 3, 7, 9), {"kernel_size": 3, "padding": 1, "stride": 2}),
        ((3, 7, 9), {"kernel_size": (2, 3), "dilation": (3, 1), "padding": (0, 2), "stride": (1, 4)}),
    ],
)
def test_folding_needs_no_scatter(shape, window):
    columns = torch.randn_like(F.unfold(torch.zeros(shape), **window))
    converted = Converted(export_of(Function(lambda _, x: F.fold(x, (7, 9), **window)), columns))
    assert converted.in_pytorch == []
    torch.testing.assert_close(converted.simulate(columns), F.fold(columns, (7, 9), **window))


def test_several_results_leave_no_tuple_behind():
    graph = rewritten(lambda _, x: tuple(torch.aminmax(x, dim=0)), torch.randn(3, 2), *decomposing())
    assert operators(graph) == ["amin", "amax"]


def test_attention_that_the_layer_does_not_take_has_fp32_scores():
    x = torch.randn(2, 5, 8).half() * 200
    graph = rewritten(lambda _, x: F.scaled_dot_product_attention(x, x, x), x, *decomposing())
    assert fake_of(only(graph, "softmax")).dtype == torch.float32


@pytest.mark.parametrize(("step", "joining"), [(1, "cat"), (2, "where")])
def test_assigning_to_a_fixed_slice(step, joining):
    graph = rewritten(
        lambda _, x: x.slice_scatter(-x[1::step], 0, 1, None, step), torch.randn(6), *decomposing()
    )
    assert operators(graph)[-1] == joining


def test_assigning_to_a_varying_slice_holds_for_other_sizes():
    def function(_, x):
        return x.slice_scatter(-x[1::2], 0, 1, None, 2)

    graph = rewritten(function, torch.randn(8), *decomposing(), varying=[0])
    assert "slice_scatter" not in operators(graph)
    for x in map(torch.randn, (4, 7, 11)):
        torch.testing.assert_close(evaluate(graph, x), [function(None, x)])


def test_assigning_a_number_to_a_mask_is_a_select():
    graph = rewritten(
        lambda _, x: x.index_put([x[:, 0] > 0], torch.tensor(5.0)), torch.randn(4, 3), *decomposing()
    )
    assert operators(graph)[-1] == "where"
