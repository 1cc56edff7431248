"""Hugging Face models and batches go into ``fit`` as they are."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import softleap as sl

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")

SIZES = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 32, "max_position_embeddings": 16}
GENERATOR = torch.Generator().manual_seed(0)
TEXTS = [torch.randint(2, 20, (3 + row % 6,), generator=GENERATOR).tolist() for row in range(96)]


def bert(kind, seed=0, **options):
    torch.manual_seed(seed)
    return getattr(transformers, f"BertFor{kind}")(transformers.BertConfig(**SIZES, **options))


@pytest.fixture(scope="module")
def tokenizer():
    from tokenizers import Tokenizer, models

    words = {"[PAD]": 0, **{f"w{number}": number for number in range(1, 20)}}
    backend = Tokenizer(models.WordLevel(words, "w1"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")


def fit(model, data, **options):
    options = {"epochs": 12, "lr": 0.01, "temperature": 0, "validation": False, **options}
    return sl.fit(model, data, "categorical", seed=0, progress=False, **options)


def loaded(post, model):
    model.load_state_dict(post.mean())
    return model.eval()


def test_a_classifier_on_a_padding_collator(tokenizer, tmp_path):
    rows = [{"input_ids": text, "label": text[0] % 2} for text in TEXTS]
    loader = DataLoader(rows, 16, True, collate_fn=transformers.DataCollatorWithPadding(tokenizer))
    post = fit(bert("SequenceClassification"), loader)
    assert post.evaluate(loader)["accuracy"] > 0.9
    encoding = tokenizer.pad({"input_ids": TEXTS}, return_tensors="pt")
    expected = loaded(post, bert("SequenceClassification"))(**encoding).logits.softmax(1)
    post.save(tmp_path / "p")
    again = sl.load(tmp_path / "p", bert("SequenceClassification", seed=1))
    for inputs in (loader, encoding, dict(encoding), tokenizer.pad({"input_ids": TEXTS})):
        assert_close(again.predict(inputs).mean, expected, atol=1e-5, rtol=1e-4)
    assert_close(post.as_module()(**encoding), expected)


def test_text_labels_follow_the_models_own_table(tokenizer):
    encoding = tokenizer.pad({"input_ids": TEXTS}, return_tensors="pt")
    labels = [["odd", "even"][text[0] % 2 == 0] for text in TEXTS]
    model = bert(
        "SequenceClassification", id2label={0: "odd", 1: "even"}, label2id={"odd": 0, "even": 1}
    )
    assert fit(model, (encoding, labels), epochs=1).classes == ["odd", "even"]


def test_token_labels_with_positions_to_ignore(tokenizer):
    rows = [{"input_ids": text, "labels": [-100] + [t % 3 for t in text[1:]]} for text in TEXTS]
    collate = transformers.DataCollatorForTokenClassification(tokenizer)
    loader = DataLoader(rows, 8, collate_fn=collate)
    post = fit(bert("TokenClassification", num_labels=3), loader, epochs=6)
    scores = post.evaluate(loader)
    own = loaded(post, bert("TokenClassification", num_labels=3))(**collate(rows))
    assert scores["accuracy"] > 0.95 and scores["nll"] == pytest.approx(own.loss.item(), rel=1e-3)


@pytest.mark.parametrize("kind", ["causal", "encoder and decoder"])
def test_a_language_model_has_the_loss_that_it_computes_itself(kind):
    tokens = (torch.arange(48)[:, None] + torch.arange(6)) % 18 + 2
    torch.manual_seed(0)
    if kind == "causal":
        config = transformers.GPT2Config(
            vocab_size=20, n_embd=16, n_layer=1, n_head=2, n_positions=8
        )
        model = transformers.GPT2LMHeadModel(config)
    else:
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=20, decoder_start_token_id=0, **sizes)
        model = transformers.T5ForConditionalGeneration(config)
    batch = {"input_ids": tokens, "labels": tokens}
    post = fit(model, batch, epochs=10)
    own = loaded(post, model)(**batch).loss.item()
    assert (
        post.evaluate(batch)["nll"] == pytest.approx(own, rel=1e-3) and own < 2.5
    )  # chance is 2.9


def test_a_lora_posterior_holds_only_the_adapter(tokenizer, tmp_path):
    peft = pytest.importorskip("peft")

    def adapted(base_seed, head_seed):
        torch.manual_seed(base_seed)
        config = transformers.BertConfig(**{**SIZES, "vocab_size": 20_000})
        base = transformers.BertForSequenceClassification(config)
        torch.manual_seed(head_seed)
        base.classifier.reset_parameters()  # as from_pretrained makes a new head each time
        return peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2))

    encoding = tokenizer.pad({"input_ids": TEXTS}, return_tensors="pt")
    data = encoding, [text[0] % 2 for text in TEXTS]
    post = fit(adapted(0, 0), data, epochs=2, checkpoint=tmp_path / "c")
    post.save(tmp_path / "p")
    for name in "pc":
        assert (tmp_path / name).stat().st_size < 20_000 * 16 * 4 / 20
        again = sl.load(tmp_path / name, adapted(0, 1))
        assert_close(again.predict(encoding).mean, post.predict(encoding).mean)
    with pytest.raises(ValueError, match=r"frozen .*word_embeddings.*frozen=True"):
        sl.load(tmp_path / "p", adapted(1, 0))
    post.save(tmp_path / "p", frozen=True)
    assert_close(
        sl.load(tmp_path / "p", adapted(1, 1)).predict(encoding).mean, again.predict(encoding).mean
    )


def test_later_batches_may_add_a_mask_and_leave_out_what_the_model_never_read(tokenizer):
    tokens = torch.tensor([text[:3] for text in TEXTS])
    batch = {"input_ids": tokens, "idx": torch.arange(96), "labels": tokens[:, 0] % 2}
    post = fit(bert("SequenceClassification"), batch, epochs=2, draws=1)
    encoding = tokenizer.pad({"input_ids": TEXTS}, return_tensors="pt")
    expected = loaded(post, bert("SequenceClassification"))(**encoding).logits.softmax(1)
    assert_close(post.predict(encoding).mean, expected, atol=1e-6, rtol=1e-5)
