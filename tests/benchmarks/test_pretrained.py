"""The cheapest rows of the table of pretrained models, with the commands run in this process."""

import pytest

from benchmarks import pretrained
from tests.helpers.cli import run_json


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "measure", "least"), [("minilm", "cosine", 0.99), ("reranker", "rank_correlation", 0.98)]
)
def test_a_row(name, measure, least):
    results = pretrained.measure(pretrained.MODELS[name], run_json)
    assert results["verification"]["passed"]
    assert results["quality"][measure] > least
    # All but the model's name and the time.
    assert len(pretrained.cells(**results)) == len(pretrained.HEADINGS) - 2
