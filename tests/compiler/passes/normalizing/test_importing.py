"""Export records a ``vmap`` as it was called. It must become ordinary operators. Nothing is built here."""

import pytest
import torch
import transformers

from tests.helpers.lowering import Converted, export_of
from tests.helpers.support import Function

GEMMA = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "sliding_window": 4,
    "initializer_range": 0.2,
    "use_cache": False,
}


def assert_converts(model, examples, others):
    converted = Converted(export_of(model, *examples))
    assert converted.in_pytorch == []
    with torch.no_grad():
        torch.testing.assert_close(converted.simulate(*others), model(*others), rtol=1e-4, atol=1e-5)


def test_a_vmap_of_the_models_own():
    model = Function(lambda _, x, y: torch.vmap(torch.outer, in_dims=(1, 0))(x, y))
    assert_converts(model, *([torch.randn(3, 2), torch.randn(2, 4)] for _ in range(2)))


def test_embedding_gemma():
    config = transformers.Gemma3TextConfig(**GEMMA, use_bidirectional_attention=True)
    model = Function(lambda self, *inputs: self.gemma(*inputs)[0], gemma=transformers.Gemma3TextModel(config))
    ids, mask = torch.randint(3, 64, (2, 8)), torch.tensor([[1] * 8, [1] * 5 + [0] * 3])
    assert_converts(model, (ids, torch.ones_like(ids)), (ids, mask))


@pytest.mark.slow
def test_gemma_3_with_an_image():
    def forward(self, ids, pixels):
        kinds, mask = (ids == 63).long(), torch.ones_like(ids)
        return self.gemma(ids, pixels, attention_mask=mask, token_type_ids=kinds).logits

    def inputs(image_at):
        ids = torch.randint(3, 60, (1, 12)).index_fill(1, torch.arange(4) + image_at, 63)
        return ids, torch.randn(1, 3, 16, 16)

    sizes = {name: GEMMA[name] for name in ("hidden_size", "intermediate_size", "num_attention_heads")}
    vision = {**sizes, "num_hidden_layers": 1, "image_size": 16, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=GEMMA, vision_config=vision, mm_tokens_per_image=4, image_token_index=63
    )
    gemma = transformers.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(gemma.model.multi_modal_projector.mm_input_projection_weight)
    assert_converts(Function(forward, gemma=gemma), inputs(2), inputs(5))
