"""Converters of Python's arithmetic on dynamic sizes. Integers compute in INT64, and floats in FP32."""

from __future__ import annotations

import operator
from typing import Any

import torch

from trt_quant.converters import layout
from trt_quant.converters.arithmetic import integer_power
from trt_quant.converters.calls import Call, converts, type_of
from trt_quant.converters.logic import compare
from trt_quant.converters.values import Value
from trt_quant.ir.operators import aten

_BINARY = {
    operator.add: "SUM",
    operator.sub: "SUB",
    operator.mul: "PROD",
    operator.truediv: "DIV",
    operator.floordiv: "FLOOR_DIV",
    operator.and_: "AND",
    operator.or_: "OR",
    torch.sym_max: "MAX",
    torch.sym_min: "MIN",
}


def _numbers(call: Call, *arguments: Any) -> list[Value]:
    return call.operands(type_of(call.result), *arguments)


@converts(aten.sym_size.int)
def convert_size(call: Call, values: Value, dim: int) -> Any:
    return layout.size_of(values, dim)


@converts(*_BINARY)
def convert_binary(call: Call, left: Any, right: Any) -> Value:
    left, right = _numbers(call, left, right)
    return left.binary(_BINARY[call.node.target], right)


@converts(operator.mod)
def convert_remainder(call: Call, left: Any, right: Any) -> Value:
    left, right = _numbers(call, left, right)
    return left - left // right * right


@converts(operator.pow)
def convert_power(call: Call, base: Any, exponent: Any) -> Value:
    (base,) = _numbers(call, base)
    if base.dtype.is_floating_point:
        return base.binary("POW", *_numbers(call, exponent))
    return integer_power(base, exponent)


@converts(operator.neg)
def convert_negation(call: Call, number: Value) -> Value:
    return 0 - number


@converts(operator.abs)
def convert_magnitude(call: Call, number: Value) -> Value:
    return number.at_least(0 - number)


@converts(torch.sym_float)
def convert_to_float(call: Call, number: Value) -> Value:
    return number


@converts(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
def convert_comparison(call: Call, left: Any, right: Any) -> Value:
    return compare(call.node.target.__name__, *call.operands(torch.int64, left, right))


@converts(torch.sym_not)
def convert_not(call: Call, condition: Value) -> Value:
    return ~condition


@converts(torch.sym_ite)
def convert_choice(call: Call, condition: Value, if_true: Any, if_false: Any) -> Value:
    if_true, if_false = _numbers(call, if_true, if_false)
    return if_true.where(condition, if_false)
