"""A write into a slice becomes a scatter. `rewritten` compares each graph with its function."""

import pytest
import torch

from tests.compiler.passes.normalizing.graphs import rewritten


def through_a_view_of_a_view(_, x):
    y = x.cos()
    first = y[0]
    first[..., 1::3] = y[1, ..., 1::3]
    first[..., 2::3] = y[2, ..., 2::3]
    return first * 2, y + 1


def with_readers_before_and_after(_, x):
    y = x + 1
    overlapping, before = y[1:], y * 2
    y[:2, 1] = x[0, 0].double()
    return before, overlapping.sin()


@pytest.mark.parametrize("function", [through_a_view_of_a_view, with_readers_before_and_after])
def test_torch_need_not_trace_it_again(function, monkeypatch):
    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")
    assert rewritten(function, torch.randn(3, 4, 6), varying=[1]).fx.nodes


@pytest.mark.parametrize("is_written", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        lambda y: y.transpose(0, 1),
        lambda y: y.type_as(y),
        lambda y: torch.einsum("ij->ji", y),
        lambda y: torch.broadcast_tensors(y, y[0])[0],
    ],
)
def test_another_kind_of_view_shares_the_write(view, is_written):
    """Only the first operator's schema says that it gives a view."""

    def function(_, x):
        other = view(y := x + 1)
        (other if is_written else y)[0] = x[1]
        return other * 2, y * 3

    assert rewritten(function, torch.randn(4, 4)).fx.nodes
