"""The GPU memory that a compiled model needs, and the cuts that spared the builder's."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Memory:
    """Bytes of GPU memory at the largest shapes, without CUDA's context and a call's inputs and outputs.

    Attributes:
        weights: As the builder stores them, with the constants of the calls that PyTorch runs.
        cache: A language model's KV cache, and a hybrid's states.
        scratch: The values between kernels. None if the builder does not say.
    """

    weights: int
    cache: int
    scratch: int | None
    total: int

    @classmethod
    def of(cls, weights: int, cache: int, scratch: int | None) -> Memory:
        return cls(weights, cache, scratch, weights + cache + (scratch or 0))


@dataclass(frozen=True)
class Cut:
    """Where one engine ends and the next begins, in a model that was too large to build at once.

    Attributes:
        after: The path of the block before it, or of the layer if it is inside a block.
        repeated_bytes: Of the next engine's weights that an earlier one has too, such as a tied embedding.
    """

    after: str
    repeated_bytes: int
