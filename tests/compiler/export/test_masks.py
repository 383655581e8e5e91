"""An attention mask must have the shape of its token ids."""

import pytest
import torch

import trt_quant
from tests.helpers.transformers import token_ids, transformer, varying
from trt_quant import TrtQuantError
from trt_quant.api.compiled import artifact_of


@pytest.mark.slow_except("bert")
@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_the_engine_refuses_a_smaller_mask_and_verify_tries_none(name):
    model, ids = transformer(name), token_ids(3, 9)
    shapes = {"input_ids": varying(4, 32), "attention_mask": varying(4, 32)}
    compiled = trt_quant.compile(model, kwarg_inputs=shapes, target="sm89")
    assert not model._forward_pre_hooks
    assert artifact_of(compiled).main.signature.rows_mix_at is None

    mask = (torch.arange(9) < torch.tensor([[9], [4], [7]])).long()
    verification = trt_quant.verify(model, compiled, {"input_ids": ids, "attention_mask": mask})
    assert verification.passed, verification
    assert verification.other_shapes
    for smaller in (mask[:1], mask[:, :5]):
        with pytest.raises(TrtQuantError, match="attention_mask"):
            compiled.simulate(input_ids=ids, attention_mask=smaller)
