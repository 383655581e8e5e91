"""`evaluate`, against figures that torch and transformers compute."""

import copy
import json
import math

import pytest
import scipy.stats
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers.browser import Document
from tests.helpers.checkpoints import IDS, tiny
from tests.helpers.language_models import causal, encoder_decoder, tokenizer
from tests.helpers.pretrained import SENTENCES
from tests.helpers.support import Function, build, decibels, mlp
from trt_quant import TrtQuantError, TrtQuantWarning, evaluate, quantize
from trt_quant.data.batches import Batch
from trt_quant.quality.noise import Baseline


def disturbed(model):
    other = copy.deepcopy(model)
    for parameter in other.parameters():
        parameter.data *= 1 + 0.1 * torch.randn_like(parameter)
    return other


def test_a_language_models_measures_leave_padding_out():
    model, mask = causal(), (torch.arange(12) < torch.tensor([[12], [5]])).long()
    other, batch = disturbed(model), {"input_ids": IDS, "attention_mask": mask}
    quality = evaluate(other, model, [{**batch, "labels": IDS}])
    expected, actual = (one(**batch, labels=IDS.masked_fill(mask == 0, -100)) for one in (model, other))
    wanted, got = (output.logits[mask.bool()] for output in (expected, actual))
    kl = F.kl_div(got.log_softmax(-1), wanted.softmax(-1), reduction="batchmean")
    assert (quality.kl, quality.sqnr_db) == pytest.approx((float(kl), decibels(wanted, got)), rel=1e-4)
    assert (quality.perplexity, quality.reference_perplexity) == pytest.approx(
        (math.exp(actual.loss), math.exp(expected.loss)), rel=1e-4
    )
    assert quality.top1_agreement == pytest.approx(
        float((wanted.argmax(-1) == got.argmax(-1)).float().mean())
    )
    assert (quality.predictions, len(quality.samples)) == (17, 2)


def test_an_encoder_is_judged_by_the_cosine_of_its_sentence_embeddings():
    model, padding = tiny("bert", vocab_size=320, max_position_embeddings=64).bert, copy.deepcopy(tokenizer())
    other, padding.pad_token = disturbed(model), padding.eos_token
    quality = evaluate(other, model, SENTENCES[:10], tokenizer=padding)
    alone = (tokenizer()(text, return_tensors="pt").input_ids for text in SENTENCES[:10])
    cosines = [
        float(F.cosine_similarity(model(ids)[0].mean(1), other(ids)[0].mean(1)).detach()) for ids in alone
    ]
    assert [sample.cosine for sample in quality.samples] == pytest.approx(cosines, abs=1e-5)
    assert quality.cosine == pytest.approx(sum(cosines) / 10, abs=1e-5)
    assert (quality.kl, quality.top1_agreement, quality.perplexity) == (None, None, None)


def test_an_engine_on_a_loader_with_labels_and_a_metric(tmp_path):
    model, x = mlp(64, 32, 10), torch.randn(40, 64)
    labels, small = model(x).argmax(-1), quantize(copy.deepcopy(model).half(), "int4")
    compiled, loader = build(small, x[:20].half()), DataLoader(TensorDataset(x, labels), 20)

    def accuracy(trial):
        rows = x[:20] if trial is model else x[:20].half()
        return (trial(rows).argmax(-1) == labels[:20]).float().mean()

    quality = evaluate(compiled, model, loader, simulate=True, metric=accuracy)
    logits = torch.cat([compiled.simulate(part.half()) for part in x.split(20)])
    assert quality.sqnr_db == pytest.approx(decibels(model(x), logits), abs=0.01)
    assert quality.top1_agreement == pytest.approx(float((logits.argmax(-1) == labels).float().mean()))
    assert (quality.score, quality.reference_score) == (float(accuracy(small)), 1)
    assert len(evaluate(compiled, model, loader, simulate=True, max_batches=1).samples) == 20
    compiled.report.save_html(tmp_path / "page.html", quality=quality)
    page = Document((tmp_path / "page.html").read_text())
    plots = [attributes.get("aria-label") for attributes in page.find("div")]
    assert {"Your metric", "Samples by KL divergence", "The worst samples", "Bytes by layer"} <= set(plots)
    assert f"sample {max(range(40), key=lambda index: quality.samples[index].kl)}" in page.texts
    with pytest.raises(TrtQuantError, match=r"batch 0, input .*outside the compiled range"):
        evaluate(compiled, model, [x], simulate=True)
    if not torch.cuda.is_available():
        with pytest.raises(TrtQuantError, match="Pass simulate=True"):
            evaluate(compiled, model, loader)


def test_equal_and_broken_models_give_figures_that_json_and_the_page_hold(tmp_path):
    model, x = (
        Function(lambda self, x: self.layer(x).masked_fill(x > 1, -torch.inf), layer=nn.Linear(8, 8)),
        torch.randn(4, 8),
    )
    same = evaluate(model, model, x)
    assert (same.sqnr_db, same.cosine, same.kl, same.top1_agreement) == (math.inf, 1, 0, 1)
    broken = evaluate(Function(lambda _, x: x * torch.nan), model, x)
    assert (broken.sqnr_db, broken.kl, broken.top1_agreement) == (-math.inf, math.inf, 0)
    for quality in (same, broken):
        assert json.loads(json.dumps(quality.to_dict(), allow_nan=False))["sqnr_db"] == str(quality.sqnr_db)
        quality.save_html(tmp_path / "page.html")
    assert "not finite" in Document((tmp_path / "page.html").read_text()).texts


def test_the_worst_output_counts_and_the_models_are_left_alone():
    model = Function(lambda self, x: (1000 * x, self.norm(x)), norm=nn.BatchNorm1d(4)).train()
    other, x = disturbed(model), torch.randn(3, 4, 5)
    quality = evaluate(other, model, [x])
    assert (model.norm.training, int(model.norm.num_batches_tracked)) == (True, 0)
    assert quality.sqnr_db == pytest.approx(decibels(model.eval()(x)[1], other.eval()(x)[1]), abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": []}, "is empty"),
        ({"data": None}, "is None"),
        ({"data": "file.txt"}, "pathlib.Path"),
        ({"data": [torch.ones(2, 5)]}, "batch 0: the reference fails"),
        ({"data": [torch.full((2, 8), torch.nan)]}, "holds NaN"),
        ({"model": mlp(8, 3)}, r"has shape \[2, 3\], and the reference's has shape \[2, 8\]"),
        ({"reference": Function(lambda _, x: x.argmax(-1))}, "no floating-point tensor"),
        ({"reference": "gpt2"}, "a str is no model"),
        ({"metric": lambda _: "good"}, "returned a str"),
        ({"max_batches": 0}, "positive integer"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(TrtQuantError, match=message):
        evaluate(**{"model": mlp(8, 8), "reference": mlp(8, 8), "data": [torch.ones(2, 8)], **options})


@pytest.mark.parametrize("padding", [-100, 0])
def test_an_encoder_decoders_outputs_each_leave_out_their_own_padding(padding):
    model, ids = encoder_decoder("t5"), IDS.clamp(min=2)
    source, target = (torch.arange(12) < torch.tensor(lengths) for lengths in ([[12], [3]], [[5], [9]]))
    batch = {"input_ids": ids, "attention_mask": source.long(), "labels": ids.masked_fill(~target, padding)}
    other = copy.deepcopy(model)
    other.encoder.final_layer_norm.weight[:8] *= 1.5
    for attention in (block.layer[1].EncDecAttention for block in other.decoder.block):
        attention.k.weight[:, :8] /= 1.5
        attention.v.weight[:, :8] /= 1.5
    quality = evaluate(other, model, [batch])
    wanted, got = (one(**batch).encoder_last_hidden_state[source] for one in (model, other))
    assert (quality.predictions, quality.sqnr_db) == (14, pytest.approx(decibels(wanted, got), rel=1e-4))


class Classifier(nn.Linear):
    def forward(self, x, labels=None):
        """As those of transformers do, it returns a loss first if it gets labels."""
        logits = super().forward(x)
        return (logits,) if labels is None else (F.cross_entropy(logits, labels), logits)


def test_labels_in_a_tuple_are_dropped_too():
    model, x = Classifier(16, 4), torch.randn(40, 16)
    other = disturbed(model)
    quality = evaluate(other, model, [(x, torch.zeros(40, dtype=torch.int64))])
    agreeing = model(x)[0].argmax(-1) == other(x)[0].argmax(-1)
    assert quality.top1_agreement == pytest.approx(float(agreeing.float().mean()))


@pytest.mark.parametrize(
    ("name", "is_loss"),
    [("gloss_logits", False), ("predicted_loss", False), ("loss", True), ("aux_loss", True)],
)
def test_only_a_loss_is_left_out(name, is_loss):
    def model(sign):
        return Function(lambda _, x: {"features": x, name: sign * (x.sum() if is_loss else x)})

    found = evaluate(model(-1), model(1), torch.randn(4, 8)).sqnr_db
    assert found == (math.inf if is_loss else pytest.approx(-20 * math.log10(2)))


class Laid(nn.Module):
    """Its output has 4 features, as many as the tokens, and `noise` in the padding."""

    def __init__(self, layout, noise):
        super().__init__()
        self.layout, self.noise = layout, noise

    def forward(self, x, attention_mask):
        return {
            "main": x[:, 0],
            "other": self.layout(x.where(attention_mask[..., None] == 1, x + self.noise)),
        }


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x,
        lambda x: x[..., 0],
        lambda x: x.mT,
        lambda x: x.transpose(0, 1),
        lambda x: x.flatten(0, 1),
        lambda x: (x @ x.mT).unsqueeze(1),
    ],
    ids=["features", "scores", "channels first", "tokens first", "flat", "attention"],
)
def test_padding_counts_in_no_layout(layout):
    batch = torch.randn(2, 4, 4), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
    reference, other = Laid(layout, torch.nan), Laid(layout, 5.0)
    assert evaluate(other, reference, [batch]).sqnr_db == math.inf
    assert Baseline(reference, [Batch(batch, {})]).noise(other) == 0


def test_an_embedding_as_wide_as_the_batch_is_long_has_no_padding():
    x, mask = torch.randn(2, 4, 4), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
    reference, other = (Laid(lambda x: x.sum(1), noise) for noise in (0.0, 0.1))
    wanted = decibels(reference(x, mask)["other"], other(x, mask)["other"])
    assert evaluate(other, reference, [(x, mask)]).sqnr_db == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("kind", ["answers", "speech"])
def test_a_padded_batch_measures_as_its_rows_do_alone(kind):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    if kind == "answers":
        config = transformers.BertConfig(**sizes, output_attentions=True, attn_implementation="eager")
        model, rows, lengths = transformers.BertForQuestionAnswering(config), IDS, (12, 5)
    else:
        config = transformers.Wav2Vec2Config(**sizes, conv_dim=[8] * 7, feat_extract_norm="layer")
        model, rows, lengths = transformers.Wav2Vec2ForCTC(config), torch.randn(2, 4000), (4000, 1500)
    other, mask = disturbed(model), (torch.arange(lengths[0]) < torch.tensor(lengths)[:, None]).long()
    padded = evaluate(other, model, [(rows, mask)])
    alone = evaluate(other, model, [row[None, :length] for row, length in zip(rows, lengths, strict=True)])
    assert (padded.sqnr_db, padded.cosine) == pytest.approx((alone.sqnr_db, alone.cosine), rel=1e-4)
    assert padded.predictions == alone.predictions


def test_a_tokenizers_name_is_refused():
    model = causal()
    with pytest.raises(TrtQuantError, match="`tokenizer` is a str"):
        evaluate(model, model, SENTENCES, tokenizer="gpt2")
    with pytest.raises(TrtQuantError, match="`tokenizer` is a str"):
        quantize(model, "int8", SENTENCES, tokenizer="gpt2")


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_score_a_row_is_ranked_across_batches(shape, tmp_path):
    reference = Function(lambda self, x: x[:, 0].reshape(shape) - 10)
    # Rounding makes ties.
    model = Function(lambda self, x: (x[:, 0] + x[:, 1]).round().reshape(shape) - 10)
    x = torch.randn(21, 2)
    quality, scores = evaluate(model, reference, x.split(5)), [one(x).flatten() for one in (model, reference)]
    assert quality.rank_correlation == pytest.approx(scipy.stats.spearmanr(*scores).statistic)
    assert quality.cosine == pytest.approx(scipy.stats.pearsonr(*scores).statistic, abs=1e-6)
    quality.save_html(tmp_path / "page.html")
    assert "Rank correlation" in (tmp_path / "page.html").read_text()


def test_scores_with_no_order_have_no_correlation(tmp_path):
    reference, constant = (Function(lambda self, x, k=k: k * x[:, :1] - 10) for k in (1, 0))
    for model, x in ((constant, torch.randn(4, 2)), (constant, torch.ones(1, 2))):
        quality = evaluate(model, reference, [x])
        assert (quality.to_dict()["rank_correlation"], quality.to_dict()["cosine"]) == ("nan", 1)
        quality.save_html(tmp_path / "page.html")
    assert evaluate(mlp(2, 3), mlp(2, 3), [torch.randn(4, 2)]).rank_correlation is None


def test_a_function_gives_the_calls_that_the_reference_gets():
    reference, x = mlp(8, 8), torch.randn(3, 8)
    model = disturbed(reference)
    quality = evaluate(model, reference, lambda: reference(reference(x)))
    assert quality == evaluate(model, reference, [x, reference(x)])
    with pytest.raises(TrtQuantError, match="never called it"):
        evaluate(model, reference, lambda: model(x))


def test_a_function_that_generates_must_not_use_a_cache():
    reference = tiny("llama")
    model, how = disturbed(reference), {"max_new_tokens": 2, "min_new_tokens": 2}
    with pytest.raises(TrtQuantError, match="use_cache=False"):
        evaluate(model, reference, lambda: reference.generate(IDS, **how, use_cache=True))
    assert evaluate(model, reference, lambda: reference.generate(IDS, **how, use_cache=False)).kl > 0


def test_a_function_that_leaves_the_encoder_out_or_needs_arguments_is_refused():
    config = transformers.T5Config(d_model=8, d_ff=8, num_layers=1, num_heads=1, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    with pytest.raises(TrtQuantError, match="encoder apart"):
        evaluate(model, model, lambda: model.generate(IDS, max_new_tokens=2, use_cache=False))
    with pytest.raises(TrtQuantError, match="Pass a function: lambda"):
        evaluate(model, model, lambda text: None)


@pytest.mark.slow
def test_a_reranker_gets_pairs(tmp_path):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_hidden_layers=1)
    model, pairs = disturbed(reference), [("Why is ice light?", text) for text in SENTENCES[:4]]
    batch = transformers.AutoTokenizer.from_pretrained(name)(pairs, padding=True, return_tensors="pt")
    records = [{"text": query, "text_pair": text} for query, text in pairs]
    (file := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    wanted = evaluate(model, reference, [dict(batch)]).sqnr_db
    assert [evaluate(model, reference, data).sqnr_db for data in (records, file)] == [wanted] * 2
    with pytest.warns(TrtQuantWarning, match="text_pair"):
        evaluate(model, reference, pairs)
