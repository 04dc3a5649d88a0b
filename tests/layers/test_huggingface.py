"""Layers inside transformers' models. The configs are tiny and random, so nothing is downloaded."""

import inspect
import pickle
from math import inf

import pytest
import torch

import gendisc_torch as gd
from tests.layers.cases import LABELS, Net, batch, close, every_case, ready, same, step

transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("gendisc_torch.interop.huggingface")

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ada", "love", "##lace", "wrote"]
SENTENCES, TAGS = [["ada", "lovelace", "wrote"], ["\u200b", "love"]], [[1, 2, 0], [1, 2]]
NAMES = {"id2label": dict(enumerate(LABELS))}
SIZES = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


@pytest.fixture
def tokenizer():
    return transformers.BertTokenizer({piece: number for number, piece in enumerate(PIECES)})


@pytest.fixture(autouse=True)
def raw_memory_shows(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda tensor, **options: torch.full_like(tensor, 7, **options))


def own_model(make):
    class Model(transformers.BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.bert, self.head = transformers.BertModel(config), make()
            self.post_init()

    return Model


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained(folder := tmp_path_factory.mktemp("bert"))
    return folder


@every_case()
def test_a_new_head_is_initialised(name, encoder):
    found = own_model(lambda: Net(name)).from_pretrained(encoder).head
    assert all(parameter.abs().max() < 1 for parameter in found.parameters())
    same(dict(found.named_buffers()), dict(Net(name).named_buffers()))


@every_case()
def test_a_trained_head_is_kept(name, tmp_path):
    def make():
        net = Net(name)
        getattr(net.layer, "make_trainable", lambda: None)()
        return net

    model, inputs = own_model(make)(transformers.BertConfig(**SIZES)), batch(name)
    model.head = ready(name)
    model.save_pretrained(tmp_path)
    same(step(type(model).from_pretrained(tmp_path).head, inputs), step(model.head, inputs))


def test_counting_does_not_silently_start_again(encoder, tmp_path):
    model, x, y = own_model(lambda: gd.GaussianNB(2, 2)).from_pretrained(encoder), torch.randn(6, 2), [0, 1] * 3
    model.head.partial_fit(x, y)
    model.save_pretrained(tmp_path)
    head = type(model).from_pretrained(tmp_path).head
    with pytest.raises(RuntimeError, match="does not load the counts"):
        head.partial_fit(x, y)
    head.load_state_dict(model.head.state_dict())
    assert head.partial_fit(x, y).statistics["prior"].tolist() == [6, 6]


def test_the_models_own_initialiser_has_the_last_word(encoder):
    class Model(own_model(lambda: gd.CRF(3))):
        def _init_weights(self, module):
            if isinstance(module, gd.CRF):
                module.transitions.data.fill_(-5)

    crf = Model.from_pretrained(encoder).head
    assert (crf.transitions == -5).all() and 0 < crf.start_transitions.abs().max() <= 0.1


def test_only_the_parameters_that_a_checkpoint_lacks_are_initialised(tmp_path):
    model = own_model(lambda: gd.CRF(3))(transformers.BertConfig(**SIZES))
    model.head.transitions.data.fill_(3)
    model.head.start_transitions = None
    model.save_pretrained(tmp_path)
    crf = type(model).from_pretrained(tmp_path).head
    assert (crf.transitions == 3).all() and 0 < crf.start_transitions.abs().max() <= 0.1


def test_each_word_has_one_step(tokenizer):
    given = hf.tokenize_words(tokenizer, SENTENCES, TAGS)
    assert given["input_ids"].tolist() == [[2, 5, 6, 7, 8, 3], [2, 1, 6, 3, 0, 0]]
    assert given["labels"].tolist() == [[-100, 1, 2, -100, 0, -100], [-100, 1, 2, -100, -100, -100]]
    assert torch.equal(given["word_mask"], given["labels"] != -100)
    cut = hf.tokenize_words(tokenizer, SENTENCES, TAGS, truncation=True, max_length=3)
    assert cut["labels"].tolist() == [[-100, 1, -100]] * 2
    with pytest.raises(ValueError, match="sentence 1 has 2 words, but 1 tags"):
        hf.tokenize_words(tokenizer, SENTENCES, [[1, 2, 0], [1]])
    with pytest.raises(TypeError, match="list of words"):
        hf.tokenize_words(tokenizer, ["ada wrote"])


def test_train_save_and_load(encoder, tokenizer, tmp_path, device):
    model = hf.AutoModelWithCRF.from_pretrained(encoder, scheme="BIO", **NAMES).to(device).train()
    given = hf.tokenize_words(tokenizer, SENTENCES, TAGS).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(40):
        optimizer.zero_grad()
        model(**given).loss.backward()
        optimizer.step()
    assert all(parameter.grad is not None for parameter in model.parameters())  # as DDP demands
    model.eval().save_pretrained(tmp_path)
    for other in hf.AutoModelWithCRF.from_pretrained(tmp_path).to(device), pickle.loads(pickle.dumps(model)):
        close(other(**given).to_tuple(), model(**given).to_tuple())
        assert torch.equal(other(**hf.tokenize_words(tokenizer, SENTENCES).to(device)).tags, given["labels"])
        assert other(given["input_ids"], labels=given["labels"].where(given["labels"] != 1, 0)).loss == inf


@pytest.mark.parametrize("family", ["bert", "roberta", "llama"])
def test_positions_must_be_named_and_agree(family, tokenizer):
    model = hf.AutoModelWithCRF.from_config(transformers.AutoConfig.for_model(family, **SIZES, **NAMES))
    ids, mask, labels = map(hf.tokenize_words(tokenizer, SENTENCES, TAGS).get, ("input_ids", "word_mask", "labels"))
    assert {"input_ids", "labels", "word_mask"} < set(inspect.signature(model.forward).parameters)
    loss, logits = model(ids, labels=labels, return_dict=False)
    close(loss, model.crf.loss(logits, labels, reduction="sum") / mask.sum())
    with pytest.raises(ValueError, match="expected labels or word_mask"):
        model(ids)
    with pytest.raises(ValueError, match=r"labels\[0, 0\] is -100, but they are -100 exactly where word_mask is false"):
        model(ids, labels=labels, word_mask=ids != 0)
