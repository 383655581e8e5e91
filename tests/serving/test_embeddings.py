"""``/v1/embeddings``, against ``SentenceTransformer.encode``."""

import json
import pydoc_data.topics
import subprocess
import sys

import openai
import pytest
import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import trt_quant
from tests.helpers.checkpoints import edited_json
from tests.helpers.cli import run, run_json
from tests.helpers.serving import client_for, metric, serving
from tests.helpers.support import decibels
from trt_quant.api.compiled import CompiledModule, artifact_of
from trt_quant.checkpoints.sentence_settings import ATTACHMENT, SentenceSettings
from trt_quant.serving.embedder import Embedder
from trt_quant.serving.errors import BadField

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "find", "broken", *(f"w{n}" for n in range(26))]
LENGTH, WIDTH = 520, 24
SIMULATES = not torch.cuda.is_available()


def words(count):
    return " ".join(f"W{n * 7 % 26}" for n in range(count))


TEXTS = [words(count) for count in (3, 700, 1, 20, 0, 515, 9, 2, 5, 4)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A checkpoint with every setting that the server has to apply. The word "broken" gives it a NaN."""
    folder = tmp_path_factory.mktemp("embeddings")
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS]:1 $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    names = ["input_ids", "token_type_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", sep_token="[SEP]", model_input_names=names
    ).save_pretrained(folder / "bert")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=600, **sizes)
    bert = transformers.BertModel(config)
    bert.embeddings.word_embeddings.weight.data[WORDS.index("broken")] = 3e38
    bert.save_pretrained(folder / "bert")
    parts = modules.Transformer(str(folder / "bert")), modules.Pooling(32, include_prompt=False)
    SentenceTransformer(
        modules=[*parts, modules.Normalize()],
        device="cpu",
        prompts={"query": "Find "},
        default_prompt_name="query",
        truncate_dim=WIDTH,
    ).save(str(folder / "model"), create_model_card=False)
    with edited_json(folder / "model/sentence_bert_config.json") as settings:
        settings |= {"max_seq_length": LENGTH, "do_lower_case": True}
    return folder


@pytest.fixture(scope="module")
def theirs(folder):
    return SentenceTransformer(str(folder / "model"), device="cpu")


@pytest.fixture(scope="module")
def compiled(folder):
    run_json("compile", folder / "model", "--simulator", "-o", folder / "model.trtq")
    return trt_quant.load(folder / "model.trtq")


@pytest.fixture(scope="module")
def address(compiled):
    with serving(compiled) as address:
        yield address


def embed(address, inputs, **options):
    answer = client_for(address).embeddings.create(model="tiny", input=inputs, **options)
    assert [one.index for one in answer.data] == list(range(len(answer.data)))
    return torch.tensor([one.embedding for one in answer.data])


def with_settings(compiled, **changes):
    artifact = artifact_of(compiled)
    saved = json.loads(artifact.attachments[ATTACHMENT]) | changes
    return CompiledModule(artifact.attach({ATTACHMENT: json.dumps(saved).encode()}))


@pytest.mark.parametrize("form", ["float", openai.omit])
def test_vectors_are_those_of_encode(address, theirs, form):
    expected = theirs.encode(TEXTS, convert_to_tensor=True)
    found = embed(address, TEXTS, encoding_format=form)
    assert min(map(decibels, expected, found)) > 60


def test_dimensions_are_cut_and_normalized_again(address, theirs):
    expected = theirs.encode(TEXTS[:1], convert_to_tensor=True, truncate_dim=8, normalize_embeddings=True)
    assert decibels(expected, embed(address, TEXTS[:1], dimensions=8)) > 60
    with pytest.raises(openai.BadRequestError, match=f"at most {WIDTH}"):
        embed(address, "w1", dimensions=WIDTH + 1)


def test_token_ids_are_taken_as_they_are_and_counted(address):
    count = metric(address, 'trt_quant_tokens_total{kind="prompt"}')
    answer = client_for(address).embeddings.create(model="tiny", input=[[2, 4, 7, 3], [2, 4, 3]])
    assert answer.usage.prompt_tokens == metric(address, 'trt_quant_tokens_total{kind="prompt"}') - count == 7


@pytest.mark.parametrize(
    ("ids", "limit"),
    [([7] * (LENGTH + 1), f"the {LENGTH} tokens"), ([2, 4], "at least 3"), ([2, 4, 32], "vocabulary of 32")],
)
def test_bad_token_ids_are_refused(address, ids, limit):
    with pytest.raises(openai.BadRequestError, match=f"item 1 .*{limit}"):
        embed(address, [[2, 4, 3], ids])


def test_a_vector_that_is_not_finite_is_the_servers_error(address):
    with pytest.raises(openai.InternalServerError):
        embed(address, ["w1", "broken"])
    assert embed(address, "w1").isfinite().all()


@pytest.mark.parametrize("count", [LENGTH - 2, 300_000])
def test_a_text_that_encode_reads_further_than_the_engine_is_refused(compiled, count):
    embedder = Embedder(with_settings(compiled, max_length=600), SIMULATES)
    assert len(embedder.tokens_of([words(LENGTH - 3)])[0].ids) == LENGTH
    with pytest.raises(BadField, match=f"(?s)more than the {LENGTH} tokens.*--length of up to 600"):
        embedder.tokens_of([words(count)])


def test_a_file_of_an_earlier_release_serves_with_a_warning(compiled):
    artifact = artifact_of(compiled)
    earlier = {name: one for name, one in artifact.attachments.items() if name != ATTACHMENT}
    with pytest.warns(trt_quant.TrtQuantWarning, match="compile it again"):
        embedder = Embedder(CompiledModule(artifact.replace(attachments=earlier)), SIMULATES)
    assert embedder.embed(embedder.tokens_of(["w1 w2"])).shape == (1, WIDTH)
    with pytest.raises(BadField, match="compile the model again"):
        embedder.check_dimensions(8)


def test_settings_that_are_not_applied_are_named_at_start_up(compiled):
    with pytest.warns(trt_quant.TrtQuantWarning, match="does not apply the checkpoint's odd, later"):
        Embedder(with_settings(compiled, ignored=["odd"], later=1), SIMULATES)


@pytest.mark.slow
def test_a_checkpoint_that_we_quantized_keeps_its_settings(folder, compiled, tmp_path):
    with pytest.warns(trt_quant.TrtQuantWarning, match="default prompt"):
        model = trt_quant.from_pretrained(folder / "model")
    model.embeddings.word_embeddings.weight.data[WORDS.index("broken")] = 0
    trt_quant.quantize(model, "int8").save_pretrained(tmp_path / "int8")
    with edited_json(tmp_path / "int8/sentence_bert_config.json") as settings:
        settings["odd"] = 1
    assert "checkpoint's odd" in run("compile", tmp_path / "int8", "-o", tmp_path / "int8.trtq").err
    found, expected = (
        SentenceSettings.unpack(artifact_of(one).attachments)
        for one in (trt_quant.load(tmp_path / "int8.trtq"), with_settings(compiled, ignored=["odd"]))
    )
    assert found == expected


@pytest.mark.slow
def test_the_command_serves_minilm_on_loopback(tmp_path):
    from langchain_openai import OpenAIEmbeddings

    name, file = "sentence-transformers/all-MiniLM-L6-v2", str(tmp_path / "minilm.trtq")
    texts = ["A cat sleeps.", " É 海 ", "", pydoc_data.topics.topics["types"]]
    run_json("compile", name, "--simulator", "-o", file)
    command = [sys.executable, "-m", "trt_quant", "serve", file, "--port", "0", *["--simulate"] * SIMULATES]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            assert address.startswith("http://127.0.0.1:")
            http = openai.DefaultHttpxClient(trust_env=False)
            client = OpenAIEmbeddings(
                base_url=address, api_key="none", check_embedding_ctx_length=False, http_client=http
            )
            found = torch.tensor(client.embed_documents(texts))
            with pytest.raises(openai.BadRequestError, match="more than the 256 tokens"):
                embed(address.removesuffix("/v1"), [1000] * 257)
        finally:
            server.terminate()
    expected = SentenceTransformer(name, device="cpu").encode(texts, convert_to_tensor=True)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
