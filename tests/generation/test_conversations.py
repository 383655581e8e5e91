"""`generate` with a list of messages, for a model that takes only text."""

import pytest

from tests.helpers.language_models import eager_text, pair
from tests.helpers.vision_language import conversation, picture
from trt_quant import TrtQuantError


def test_one_conversation_and_several():
    model, compiled = pair("llama")
    expected = [eager_text(model, f"Q:{text} A:", 4) for text in ("Bees", "The ferry")]
    first, second = [{"role": "user", "content": "Bees"}], conversation("The ", "ferry")
    assert compiled.generate(first, 4, chat=True, simulate=True) == expected[0]
    assert compiled.generate([first, second], 4, chat=True, simulate=True) == expected


@pytest.mark.parametrize(
    ("messages", "message"),
    [([{"content": "Bees"}], "message 0: it has no role"), (conversation(picture(8, 8)), "takes no images")],
)
def test_what_it_refuses(messages, message):
    with pytest.raises(TrtQuantError, match=message):
        pair("llama")[1].generate(messages, chat=True, simulate=True)
