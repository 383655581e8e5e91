"""LangChain, lm-eval and schemathesis against the server, on loopback."""

import os
import subprocess
import sys

import openai
import pydantic
import pytest

from tests.helpers.chat_model import LENGTH, chat_pair, chat_tokenizer, wanting_to_say
from tests.helpers.serving import configured, serving

pytestmark = pytest.mark.slow

QUESTIONS = [
    {"question": "Bees make", "choices": ["honey", "ships", "rain in spring"], "answer": 0},
    {"question": "The ferry leaves at", "choices": ["green", "noon", "海"], "answer": 1},
    {"question": "Two and two are", "choices": ["three", "five", "four"], "answer": 2},
    {"question": "It rained all day. " * 40 + "The road is", "choices": ["wet", "dry", "a"], "answer": 0},
]


class Trip(pydantic.BaseModel):
    """Books a trip."""

    by_sea: bool
    days: int = pydantic.Field(ge=1, le=9)


@pytest.fixture(scope="module")
def address():
    with serving(chat_pair()[1]) as address:
        yield address


@pytest.fixture(autouse=True)
def _direct(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


def langchain_model(address, **options):
    from langchain_openai import ChatOpenAI

    direct = openai.DefaultHttpxClient(trust_env=False)
    return ChatOpenAI(base_url=f"{address}/v1", api_key="none", model="tiny", http_client=direct, **options)


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchains_structured_output(address, method):
    model = langchain_model(address, reasoning_effort="none").with_structured_output(Trip, method=method)
    assert isinstance(model.invoke("Plan one."), Trip)


def test_langchain_calls_a_tool_and_sends_its_result_back():
    from langchain_core.messages import HumanMessage, ToolMessage

    call = '<tool_call>{"name": "Trip", "arguments": {"by_sea": true, "days": 3}}</tool_call><|im_end|>'
    with serving(configured(chat_pair()[1], sequence_bias=wanting_to_say(call))) as address:
        model, question = langchain_model(address, stream_usage=True).bind_tools([Trip]), HumanMessage("Go")
        first, *rest = model.stream([question])
        (made,) = (answer := sum(rest, first)).tool_calls
        after = model.invoke([question, answer, ToolMessage("Booked", tool_call_id=made["id"])])
    assert (made["name"], made["args"]) == ("Trip", {"by_sea": True, "days": 3})
    assert after.usage_metadata["input_token_details"]["cache_read"] >= answer.usage_metadata["input_tokens"]


def test_lm_eval_scores_a_task_as_through_transformers(address, tmp_path):
    import datasets
    from lm_eval import evaluate
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    def scored(model):
        config = {
            "task": "own",
            "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(QUESTIONS)},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "question",
            "doc_to_choice": "choices",
            "doc_to_target": "answer",
            "num_fewshot": 0,
        }
        result = evaluate(model, {"own": ConfigurableTask(config=config)}, bootstrap_iters=0)
        likelihoods = [one for sample in result["samples"]["own"] for one in sample["filtered_resps"]]
        return result["results"]["own"], *zip(*likelihoods, strict=True)

    chat_tokenizer().save_pretrained(tmp_path)
    options = {"tokenizer": str(tmp_path), "batch_size": 4, "max_length": LENGTH}
    url = f"{address}/v1/completions"
    found = scored(LocalCompletionsAPI(url, "huggingface", model="tiny", **options))
    wanted = scored(HFLM(chat_pair()[0], **options))
    assert (found[0], found[2]) == (wanted[0], wanted[2])
    assert found[1] == pytest.approx(wanted[1], rel=1e-3)


def test_schemathesis_finds_no_server_error(tmp_path):
    # An end token soon, since most requests set no length.
    with serving(configured(chat_pair()[1], exponential_decay_length_penalty=[1, 3.0])) as address:
        command = [
            os.path.join(os.path.dirname(sys.executable), "schemathesis"),
            "run",
            f"{address}/openapi.json",
        ]
        command += [
            "--checks=not_a_server_error",
            "--max-examples=25",
            "--phases=fuzzing",
            "--seed=0",
            "--request-timeout=120",
        ]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:]
