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


def with_a_transposed_view(_, x):
    y = x + 1
    other = y.transpose(0, 1)
    y[0] = x[1]
    return other * 2


@pytest.mark.parametrize("function", [through_a_view_of_a_view, with_readers_before_and_after])
def test_torch_need_not_trace_it_again(function, monkeypatch):
    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")
    assert rewritten(function, torch.randn(3, 4, 6), varying=[1]).fx.nodes


def test_another_kind_of_view_sees_the_write_too():
    assert rewritten(with_a_transposed_view, torch.randn(3, 4, 6)).fx.nodes
