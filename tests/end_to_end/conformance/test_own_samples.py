"""Our own samples. They also show that each form in the allow-list reaches an engine, and is right there."""

import functools

import pytest
import torch

from tests.end_to_end.conformance.harness import assert_conforms, run_cases
from tests.end_to_end.conformance.own_samples import FLOATS, TYPES, mixed_cases, own_cases, size_cases
from trt_quant.compiler.convertibility.forms import TESTED_TYPES

each_type = pytest.mark.parametrize("dtype", TYPES, ids=str)

# They have converters that run only where a size varies.
WITH_SIZES = (
    "full",
    "arange",
    "scalar_tensor",
    "slices",
    "last",
    "negative indices",
    "assign to slices",
    "beside",
)
# Torch has no such kernel for the CPU, so there is no result to compare with.
WITHOUT_A_REFERENCE = {(torch.ops.aten.avg_pool3d.default, dtype) for dtype in FLOATS[1:]}


def named(cases, *beginnings):
    return [case for case in cases if case.name.startswith(beginnings)]


@functools.cache
def quick_outcomes():
    return [
        *run_cases([*own_cases(torch.float32), *named(own_cases(torch.bool), "bitwise")]),
        *run_cases([*named(own_cases(torch.float32), *WITH_SIZES), *size_cases()], varying=True),
    ]


def reached(outcomes):
    return set().union(*(outcome.forms for outcome in outcomes))


def test_the_samples_are_right_and_stay_in_the_engine():
    assert_conforms(quick_outcomes(), in_engine=True)


def test_each_allowed_operator_has_a_sample():
    assert TESTED_TYPES.keys() - {operator for operator, _ in reached(quick_outcomes())} == set()


@pytest.mark.slow_except("torch.float16", "torch.int32")
@pytest.mark.parametrize("dtype", TYPES[1:], ids=str)
def test_some_samples_in_each_other_type(dtype):
    part = TYPES.index(dtype)
    assert_conforms(run_cases([*own_cases(dtype)[part::7], *mixed_cases(dtype, TYPES)[part::23]]))


def test_some_samples_build():
    assert_conforms(run_cases(own_cases(torch.float16)[3::10], build=True))


@pytest.mark.slow
@each_type
def test_each_allowed_form_has_a_sample(dtype):
    outcomes = [*run_cases(own_cases(dtype)), *run_cases([*own_cases(dtype), *size_cases()], varying=True)]
    assert_conforms(outcomes)
    allowed = [operator for operator, types in TESTED_TYPES.items() if dtype in types or not types]
    wanted = {(operator, dtype) for operator in allowed if TESTED_TYPES[operator]} - WITHOUT_A_REFERENCE
    wanted |= {(operator, "varying") for operator in allowed if (operator, dtype) not in WITHOUT_A_REFERENCE}
    assert wanted - reached(outcomes) == set()


@pytest.mark.conformance
@each_type
def test_mixed_types(dtype):
    assert_conforms(run_cases(mixed_cases(dtype, TYPES)))


@pytest.mark.conformance
@each_type
def test_the_samples_build(dtype):
    varying = [*named(own_cases(dtype), *WITH_SIZES), *size_cases() * (dtype == torch.float32)]
    assert_conforms([*run_cases(own_cases(dtype), build=True), *run_cases(varying, varying=True, build=True)])
