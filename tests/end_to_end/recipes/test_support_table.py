"""If one of these fails after a change to the network, run: python -m tests.helpers.support_table"""

import pytest

from tests.helpers.recipes import CASES
from tests.helpers.support import modes
from tests.helpers.support_table import OTHERS, VERSIONS, label, linear_row, mode_in, read_page, standard_row
from trt_quant.upstream.toolchain import installed_version

pytestmark = pytest.mark.skipif(installed_version() not in VERSIONS, reason="the page has no such column")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_page_has_each_recipes_mode(case):
    assert mode_in(read_page()[label(case)][-1], installed_version()) == case.mode


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_real_builds_agree_with_it_on_every_architecture(case):
    formats, found = linear_row(case)
    assert [mode_in(cell, installed_version()) for cell in read_page()[label(case)]] == [*formats, *found]


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_and_for_convolutions_and_attention(name):
    assert modes(OTHERS[name]()) == [mode_in(read_page()[name][0], installed_version())]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_and_for_standard_tensorrt(case):
    assert read_page(standard=True)[label(case)] == standard_row(case)
