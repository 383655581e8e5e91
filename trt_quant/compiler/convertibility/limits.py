"""The arguments that converters don't take, or would get wrong, in operators and types that they do take."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from trt_quant.converters.arithmetic import MAX_DIVISOR_BITS, significant_bits
from trt_quant.converters.reductions import MAX_TOP_K
from trt_quant.converters.resize import RESIZES
from trt_quant.ir.graph import always, constant_of, fake_of, named_arguments
from trt_quant.ir.marks import marks
from trt_quant.ir.operators import ADAPTIVE_POOLS, aten, is_view, operator_of
from trt_quant.report.reasons import Cause, Reason
from trt_quant.targets.quirks import Quirk, quirks_of
from trt_quant.upstream import IS_RTX
from trt_quant.upstream.toolchain import installed_version

Limit = Callable[[fx.Node], Reason | str | bool | None]
"""Returns why a call is unsupported, or a false value if it is supported."""

_LIMITS: dict[Any, list[Limit]] = {}
_SMALLEST_DIVISOR = 2.0**-20


def why_beyond_limits(node: fx.Node) -> Reason | None:
    for limit in (_float_size_is_rounded, *_LIMITS.get(node.target, ())):
        if found := limit(node):
            return found if isinstance(found, Reason) else Cause.UNTESTED_FORM(form=found)
    return None


def _limits(*targets: Any) -> Callable[[Limit], Limit]:
    def register(limit: Limit) -> Limit:
        for target in targets:
            _LIMITS.setdefault(target, []).append(limit)
        return limit

    return register


def _are_fixed(sizes: Iterable[Any]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _float_size_is_rounded(node: fx.Node) -> str | bool:
    """Python computes it in FP64 and an engine in FP32, so the two might round to different integers."""
    if not any(isinstance(fake, torch.SymFloat) for fake in fake_of(node.all_input_nodes)):
        return False
    result = fake_of(node)
    if isinstance(result, Tensor):
        rounds = not result.is_floating_point() and result.dtype != torch.bool
    else:
        rounds = not isinstance(result, torch.SymFloat) or node.target in (operator.floordiv, operator.mod)
    return rounds and "rounding or comparing a float that comes from a size"


@_limits(operator.floordiv, operator.mod, operator.eq, operator.ne)
@_limits(operator.lt, operator.le, operator.gt, operator.ge)
def _size_beside_a_float(node: fx.Node) -> str | bool:
    return any(isinstance(number, float) for number in node.args) and "this operation on a size and a float"


@_limits(operator.and_, operator.or_)
def _bits_of_a_size(node: fx.Node) -> str | bool:
    return not isinstance(fake_of(node), torch.SymBool) and "a bitwise operation on sizes"


@_limits(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar, operator.pow)
def _integer_power(node: fx.Node) -> str | bool:
    result, exponent = fake_of(node), constant_of(node.args[1])
    is_float = (
        result.is_floating_point() if isinstance(result, Tensor) else isinstance(result, torch.SymFloat)
    )
    if node.target is aten.pow.Scalar and isinstance(base := node.args[0], int) and base % 2 == 0:
        return False
    return not is_float and (exponent is None or exponent < 0) and "an integer to a varying or negative power"


@_limits(aten.remainder.Tensor, aten.remainder.Scalar, aten.fmod.Tensor, aten.fmod.Scalar)
@_limits(aten.floor_divide.default, aten.floor_divide.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def _float_remainder(node: fx.Node) -> str | bool:
    """TensorRT has no remainder. One made of a rounded quotient is off by the whole divisor at times."""
    result = fake_of(node)
    if not result.is_floating_point() or node.kwargs.get("rounding_mode", "floor") != "floor":
        return False
    divisor = constant_of(node.args[1])
    if divisor is None or not _SMALLEST_DIVISOR <= abs(divisor) <= torch.finfo(result.dtype).max:
        return "the remainder of floats, unless by a constant,"
    is_16_bit_quotient = result.element_size() == 2 and operator_of(node) not in ("remainder", "fmod")
    return (
        is_16_bit_quotient
        and float(torch.tensor(float(divisor), dtype=result.dtype)) != divisor
        and "floor division by a constant that 16 bits do not hold"
    )


@_limits(aten.arange.start_step)
def _fractional_range(node: fx.Node) -> str | bool:
    numbers = fake_of([named_arguments(node)[name] for name in ("start", "end", "step")])
    if isinstance(numbers[0], float) and fake_of(node).is_floating_point():
        # The converter adds the start's fraction afterwards.
        numbers = numbers[1:]
    is_whole = all(
        isinstance(n, int | torch.SymInt) or (isinstance(n, float) and n % 1 == 0) for n in numbers
    )
    return not is_whole and "a varying range of fractions"


@_limits(aten.gelu.default, aten.leaky_relu.default, aten.elu.default, aten.softplus.default)
@_limits(aten.addmm.default, aten.scaled_dot_product_attention.default)
def _varying_parameter(node: fx.Node) -> str | bool:
    has_one = not all(isinstance(fake, Tensor) for fake in fake_of(node.all_input_nodes))
    return has_one and "a parameter that varies"


@_limits(aten.sort.default, aten.topk.default)
def _long_sort(node: fx.Node) -> str | bool:
    shape = fake_of(node)[0].shape
    count = shape[named_arguments(node)["dim"]] if shape else 1
    return not always(count <= MAX_TOP_K) and f"sorting what may be more than {MAX_TOP_K} elements"


@_limits(aten.index.Tensor, aten.index_put.default)
def _mask_or_accumulation(node: fx.Node) -> str | bool:
    arguments = named_arguments(node)
    if any(index is not None and index.dtype == torch.bool for index in fake_of(arguments["indices"])):
        return "indexing by a mask"
    return bool(arguments.get("accumulate")) and "accumulating at many positions"


@_limits(aten.native_layer_norm.default, aten.native_group_norm.default)
@_limits(aten._native_batch_norm_legit_no_training.default)
def _used_statistics(node: fx.Node) -> str | bool:
    return (
        any(user.args[1] > 0 and user.users for user in node.users) and "a norm that returns its statistics"
    )


@_limits(aten.native_layer_norm.default)
def _varying_normalized_shape(node: fx.Node) -> str | bool:
    return not _are_fixed(node.args[1]) and "normalizing over axes that vary"


@_limits(aten.convolution.default, aten.native_group_norm.default)
def _varying_channels(node: fx.Node) -> str | bool:
    values, *weights = (fake for fake in fake_of(node.args[:3]) if fake is not None)
    sizes = (values.shape[1], *(size for weight in weights for size in weight.shape))
    return not _are_fixed(sizes) and "a varying number of channels or weights"


@_limits(aten.max_pool2d.default, aten.max_pool3d.default, aten.avg_pool2d.default, aten.avg_pool3d.default)
def _unusual_window(node: fx.Node) -> str | bool:
    arguments = named_arguments(node)
    if len(node.all_input_nodes) > 1:
        return "a window whose size varies"
    if arguments["ceil_mode"] or arguments.get("divisor_override"):
        return "pooling with this ceil_mode or divisor_override"
    return set(arguments.get("dilation", [1])) != {1} and "dilated pooling"


@_limits(*ADAPTIVE_POOLS)
def _uneven_windows(node: fx.Node) -> Reason | bool:
    return is_uneven_adaptive_pool(node) and Cause.UNEVEN_POOLING()


def is_uneven_adaptive_pool(node: fx.Node) -> bool:
    """Whether the windows may differ in size. TensorRT's pooling has only one."""
    counts: Any = node.args[1]
    sizes = fake_of(node.args[0]).shape[-len(counts) :]
    return not all(
        isinstance(count, int) and (count == 1 or (isinstance(size, int) and size % count == 0))
        for size, count in zip(sizes, counts, strict=True)
    )


@_limits(*RESIZES)
def _uneven_resize(node: fx.Node) -> Reason | bool:
    """Torch samples by the scale factor, and TensorRT by the ratio of the sizes."""
    arguments = named_arguments(node)

    def is_even(size: Any, factor: Any) -> bool:
        if not isinstance(factor, float | int):
            return False
        if arguments.get("align_corners"):
            return isinstance(size, int) or significant_bits(float(factor)) <= MAX_DIVISOR_BITS
        return factor * (size if isinstance(size, int) else 1) % 1 == 0

    sizes, factors = fake_of(node.args[0]).shape[2:], arguments["scale_factors"] or ()
    return not all(map(is_even, sizes, factors)) and Cause.UNEVEN_RESIZE()


@_limits(aten.scaled_dot_product_attention.default)
def _attention_shapes(node: fx.Node) -> Reason | bool:
    return not fits_attention_layer(node) and Cause.ATTENTION_SHAPES()


@_limits(aten.scaled_dot_product_attention.default)
def _shared_query(node: fx.Node) -> str | bool:
    """Refuse a second attention layer on one query, as an IP-Adapter has. It is then decomposed."""
    if Quirk.SHARED_QUERY not in quirks_of(IS_RTX, installed_version()):
        return False
    query: Any = node.args[0]
    others = (user for user in query.users if user is not node and user.target is node.target)
    return (
        any(other.args[0] is query and other < node for other in others) and "a second attention on one query"
    )


@_limits(aten.scaled_dot_product_attention.default)
def _constant_key_or_upcast(node: fx.Node) -> str | bool:
    """Refuse what TensorRT's attention layer is reported to get wrong or fail on. It is then decomposed."""
    quirks = quirks_of(IS_RTX, installed_version())
    operands = [named_arguments(node)[name] for name in ("query", "key", "value")]
    if marks(node).direct:
        return False  # It passed before lowering added its own casts.
    if fake_of(node).element_size() == 2:
        return Quirk.CONSTANT_KEY in quirks and not _reads_an_input(operands[1]) and "a constant key"
    return (
        Quirk.UPCAST_ATTENTION in quirks and any(map(_is_upcast, operands)) and "attention on upcast operands"
    )


def _reads_an_input(node: fx.Node) -> bool:
    """Whether its values, and not only its shape, depend on the model's inputs."""
    pending, seen = [node], {node}
    while pending and pending[-1].op != "placeholder":
        earlier = [one for one in pending.pop().all_input_nodes if not isinstance(fake_of(one), torch.SymInt)]
        pending += [one for one in earlier if one not in seen]
        seen.update(earlier)
    return bool(pending)


def _is_upcast(node: Any) -> bool:
    while is_view(node):
        node = node.args[0]
    return operator_of(node) == "to_copy" and fake_of(node.args[0]).dtype in (torch.float16, torch.bfloat16)


def fits_attention_layer(node: fx.Node) -> bool:
    """Whether TensorRT's attention layer takes these shapes. Other attention is decomposed into matmuls."""
    arguments = named_arguments(node)
    query, key, value = (fake_of(arguments[name]).shape for name in ("query", "key", "value"))
    if not len(query) == len(key) == len(value) == 4 or (arguments["is_causal"] and arguments["attn_mask"]):
        return False
    if not _are_fixed(shape[axis] for shape in (query, key, value) for axis in (1, 3)):
        return False
    same_batch = str(query[0]) == str(key[0]) == str(value[0])
    return same_batch and query[3] == key[3] == value[3] and key[1] == value[1] and query[1] % key[1] == 0
