"""Short exact forms of the recurrences in hybrid models, in place of transformers' loops over tokens.

transformers keeps each recurrence in a function that a CUDA kernel may replace. Ours take the same arguments.
Those of one token follow its decoding path, and give a step's second profile a form of its own.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trt_quant.ir.custom_ops import JOIN_FORMS, WHILE_DECODING
from trt_quant.ir.recurrence import CHUNK, RECURRENCE

# The flash-linear-attention library's, which these models were trained with.
_NORM_EPSILON = 1e-6

Results = tuple[Tensor, Tensor]


def _in_chunks(*operands: Any) -> Results:
    return RECURRENCE(*operands, _most(operands[0].shape[1]))


def _for_one_token(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor
) -> Results:
    """`RECURRENCE` for the first token, as products and sums, which the builder fuses around the state."""
    query, key, decay = (one[:, 0, :, None] for one in (query, key, decay))
    value, state = value[:, 0, ..., None], state * decay.exp()

    def along(vectors: Tensor, other: Tensor) -> Tensor:
        return (vectors * other).sum(-1, keepdim=True)

    if beta is not None:
        value = (value - along(state, key)) * beta[:, 0, ..., None]
    # A result from the new state would take another pass over it.
    result = along(state, query) + value * along(key, query)
    return result.squeeze(-1)[:, None], state + value * key


def _either_form(prefilled: Results, decoded: Results, tokens: int) -> Results:
    result, state = (
        JOIN_FORMS(first, WHILE_DECODING(second.expand_as(first), tokens), tokens)
        for first, second in zip(prefilled, decoded, strict=True)
    )
    return result, state


def _most(size: Any) -> int:
    """Return the largest value of a size. If it has no bound, this fixes its number of chunks."""
    if not isinstance(size, torch.SymInt):
        return size
    bound = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(bound) if bound < sys.maxsize - 1 else int((size + CHUNK - 1) // CHUNK) * CHUNK


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    two_forms: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule, with a decay for each head or, as in Kimi's, for each channel of the keys."""
    rows, tokens, heads, size = value.shape
    # As one tensor, so that one kernel normalizes both before another reads the state.
    both = torch.cat([query, key], 2).float()
    if use_qk_l2norm_in_kernel:
        both = both * (both.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
    query, key = both.chunk(2, 2)
    query, key = _for_each_head(query * key.shape[-1] ** -0.5, heads), _for_each_head(key, heads)
    state = key.new_zeros(rows, heads, size, key.shape[-1]) if initial_state is None else initial_state.mT
    decay = g if g.dim() == 4 else g[..., None]
    operands = query, key, value.float(), decay.float(), beta.float()[..., None], state.float()
    result, state = _in_chunks(*operands)
    if two_forms:
        result, state = _either_form((result, state), _for_one_token(*operands), tokens)
    return result.to(value.dtype), state.mT if output_final_state else None


def state_space_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    dt_softplus: bool,
    initial_states: Tensor,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    lengths: Tensor,
    two_forms: bool = False,
    **_: Any,
) -> Results:
    """Mamba-2's scan after `lengths` tokens. Like transformers, this limits `dt` in prefill alone."""
    inputs, heads = hidden_states.float(), hidden_states.shape[2]
    query, key = _for_each_head(C.float(), heads), _for_each_head(B.float(), heads)
    dt = dt + dt_bias.to(dt.dtype)
    dt = (F.softplus(dt) if dt_softplus else dt).float()[..., None]

    def scan(form: Callable[..., Results], steps: Tensor) -> Results:
        return form(query, key, inputs * steps, A.float()[:, None] * steps, None, initial_states.float())

    result, state = scan(_in_chunks, limited := dt.clamp(*dt_limit))
    if two_forms:
        dt = torch.where(lengths[:, None, None, None] == 0, limited, dt)
        result, state = _either_form((result, state), scan(_for_one_token, dt), inputs.shape[1])
    return result + D[:, None] * inputs, state


def selective_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    initial_state: Tensor | None = None,
    two_forms: bool = False,
    **_: Any,
) -> Tensor | Results:
    """Mamba's scan over ``[batch, channels, tokens]``, in which each round spans twice the tokens."""
    tokens = hidden_states.shape[2]
    dt = dt if delta_bias is None else dt + delta_bias.to(dt.dtype)[:, None]
    dt = (F.softplus(dt) if delta_softplus else dt).float()[..., None]
    query, decay = C.float().mT[:, None], dt * A.float()[:, None]
    added = dt * hidden_states.float()[..., None] * B.float().mT[:, None]
    spanned, states = dt, added
    for level in range((_most(tokens) - 1).bit_length()):
        before = (F.pad(one, (0, 0, 2**level, 0))[:, :, :tokens] for one in (states, spanned))
        states, spanned = states + (spanned * A.float()[:, None]).exp() * next(before), spanned + next(before)
    if initial_state is not None:
        states = states + (spanned * A.float()[:, None]).exp() * initial_state[:, :, None]
    result, state = (states * query).sum(-1), states[:, :, -1]
    if two_forms and initial_state is not None:
        stepped = initial_state * decay[:, :, 0].exp() + added[:, :, 0]
        decoded = (stepped * query[:, :, 0]).sum(-1, keepdim=True), stepped
        result, state = _either_form((result, state), decoded, tokens)
    result = result.to(hidden_states.dtype)
    result = result if D is None else result + hidden_states * D[:, None]
    result = result if z is None else result * F.silu(z)
    return (result, state) if return_last_state else result


def causal_convolution(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **_: Any
) -> Tensor:
    """A depthwise convolution as a sum of shifted inputs, which fuses with its neighbours."""
    from transformers.activations import ACT2FN

    tokens, taps = hidden_states.shape[2], weight.shape[1]
    padded = F.pad(hidden_states.to(weight.dtype), (taps - 1, 0)).float()
    terms = [padded[:, :, tap : tap + tokens] * weight[:, tap, None].float() for tap in range(taps)]
    terms += [] if bias is None else [bias[:, None].float()]
    result = functools.reduce(torch.add, terms).to(weight.dtype)
    return (result if activation is None else ACT2FN[activation](result)).to(hidden_states.dtype)


def _for_each_head(values: Tensor, heads: int) -> Tensor:
    return values.unsqueeze(3).expand(-1, -1, -1, heads // values.shape[2], -1).flatten(2, 3)


SELECTIVE_SCAN = "mamba_selective_scan"
DELTA_RULES = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")
UNROLLED: dict[str, Any] = {SELECTIVE_SCAN: selective_scan} | dict.fromkeys(DELTA_RULES, delta_rule)
"""Our forms of the functions that loop over tokens, by transformers' names."""

IN_A_STEP: dict[str, Any] = UNROLLED | {
    "mamba2_chunk_scan": state_space_scan,
    "causal_conv1d_fn": causal_convolution,
}
"""Our forms for a step with states."""
