"""A CRF head on any of transformers' token-classification models, and the way from words to the steps of its chain."""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.utils import ModelOutput

from gendisc_torch.chain import TagConstraints
from gendisc_torch.checks import IGNORE, require, require_shape
from gendisc_torch.models import CRF

_SUFFIX = "WithCRF"
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


@dataclass
class CRFOutput(ModelOutput):  # type: ignore[misc]
    """``tags`` are the ``(batch, time)`` best path, -100 off the words' first pieces. A training step has none."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    tags: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


class AutoModelWithCRF:
    """Stands where ``AutoModelForTokenClassification`` would, and builds :func:`with_crf` of the class that it picks.

    ``scheme`` names the tagging scheme of the config's ``id2label``, as in ``TagConstraints.from_labels``. It is saved
    with the config. Without one, any tag may follow any other.
    """

    @staticmethod
    def from_pretrained(name: Any, *, scheme: str | None = None, **options: Any) -> Any:
        hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
        config = options.get("config") or transformers.AutoConfig.from_pretrained(name, **hub)
        return _class_for(config).from_pretrained(name, scheme=scheme, **options)

    @staticmethod
    def from_config(config: Any, *, scheme: str | None = None) -> Any:
        return _class_for(config)(config, scheme=scheme)


@functools.cache
def with_crf(base: Any) -> Any:
    """Return a subclass of a token-classification model that has a ``crf`` on its logits.

    It takes ``labels``, ``word_mask`` or both, which must then agree, and returns a :class:`CRFOutput`.
    """

    def __init__(self: Any, config: Any, scheme: str | None = None) -> None:
        base.__init__(self, config)
        scheme = self.config.crf_scheme = scheme or getattr(config, "crf_scheme", None)
        constraints = None if scheme is None else TagConstraints.from_labels(config.id2label, scheme)
        self.crf = CRF(config.num_labels, constraints=constraints)

    def forward(
        self: Any, *inputs: Any, labels: Tensor | None = None, word_mask: Tensor | None = None, **options: Any
    ) -> Any:
        as_object = options.pop("return_dict", None)
        encoded = base.forward(self, *inputs, **options, return_dict=True)
        if encoded.loss is not None:
            raise TypeError("pass labels by keyword")
        loss, tags = apply_head(self.crf, encoded.logits, labels, word_mask)
        output = CRFOutput(loss, encoded.logits, tags, encoded.hidden_states, encoded.attentions)
        return output if (self.config.return_dict if as_object is None else as_object) else output.to_tuple()

    # The Trainer keeps those columns of a data set that the signature names.
    given = [*inspect.signature(base.forward).parameters.values()]
    given.append(inspect.Parameter("word_mask", inspect.Parameter.KEYWORD_ONLY, default=None))
    forward.__signature__ = inspect.Signature(sorted(given, key=lambda own: own.kind))  # type: ignore[attr-defined]
    members = {"__init__": __init__, "forward": forward, "accepts_loss_kwargs": False, "__module__": __name__}
    return type(base.__name__ + _SUFFIX, (base,), members)


def apply_head(
    crf: CRF, logits: Tensor, labels: Tensor | None, word_mask: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Return the loss per word if there are labels, and the best tags unless this is a training step."""
    if labels is None:
        if word_mask is None:
            raise ValueError(
                "expected labels or word_mask: a CRF must decode over the positions that it was trained on. "
                "tokenize_words gives both, and word_mask(encoding) the latter"
            )
        return None, crf.decode(logits, mask=word_mask)
    if word_mask is not None:
        require_shape(word_mask, "word_mask", labels.shape)
        require((labels != IGNORE) == word_mask, labels, "labels", "they are -100 exactly where word_mask is false")
    loss = crf.loss(logits, labels, reduction="token_mean")
    return loss, None if crf.training else crf.decode(logits, mask=labels != IGNORE)


def word_mask(encoding: Any) -> Tensor:
    """Return the ``(batch, time)`` mask of each word's first piece, from a padded encoding or its rows' ``word_ids``.

    >>> word_mask([[None, 0, 0, 1, None]])
    tensor([[False,  True, False,  True, False]])
    """
    rows = _word_ids(encoding) if hasattr(encoding, "word_ids") else encoding
    if len({len(row) for row in rows}) > 1:
        raise ValueError("expected rows of one length: tokenize with padding=True")
    firsts = [
        [word is not None and word != before for before, word in zip([None, *row], row, strict=False)] for row in rows
    ]
    return torch.tensor(firsts, dtype=torch.bool)


def tokenize_words(
    tokenizer: Any, sentences: Sequence[Sequence[str]], tags: Sequence[Sequence[int]] | None = None, **options: Any
) -> Any:
    """Return a padded batch for lists of words, with its ``word_mask`` and, if each word has a tag, its ``labels``.

    Each word has one step, unless ``truncation`` cuts it off: one that the tokenizer would drop, such as a zero-width
    space, becomes the unknown token. Other options are the tokenizer's.
    """
    if any(isinstance(sentence, str) for sentence in sentences):
        raise TypeError("expected each sentence as a list of words")
    options = {"padding": True, **options, "is_split_into_words": True, "return_tensors": "pt"}
    batch = tokenizer([list(sentence) for sentence in sentences], **options)
    if len(batch["input_ids"]) != len(sentences):
        raise ValueError("expected one row for each sentence: split a long one into windows beforehand")
    seen = [set(row) for row in _word_ids(batch)]
    whole = [
        [word if place in found else tokenizer.unk_token or "?" for place, word in enumerate(sentence)]
        for sentence, found in zip(sentences, seen, strict=True)
    ]
    if whole != [list(sentence) for sentence in sentences]:
        batch = tokenizer(whole, **options)
    mask = batch["word_mask"] = word_mask(batch)
    if tags is not None:
        if len(tags) != len(sentences):
            raise ValueError(f"expected tags for {len(sentences)} sentences, got {len(tags)}")
        for row, (sentence, own) in enumerate(zip(sentences, tags, strict=True)):
            if len(sentence) != len(own):
                raise ValueError(f"sentence {row} has {len(sentence)} words, but {len(own)} tags")
        spread = [
            [IGNORE if word is None else own[word] for word in row]
            for own, row in zip(tags, _word_ids(batch), strict=True)
        ]
        batch["labels"] = torch.tensor(spread).where(mask, IGNORE)
    return batch


def _word_ids(encoding: Any) -> list[list[int | None]]:
    if encoding.encodings is None:
        raise ValueError("expected the encoding of a fast tokenizer, which knows each piece's word")
    return [row.word_ids for row in encoding.encodings]


def _class_for(config: Any) -> Any:
    known = transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING
    if type(config) not in known:
        raise ValueError(f"transformers has no token-classification model for {type(config).__name__}")
    return with_crf(known[type(config)])


def __getattr__(name: str) -> Any:
    """Find a class such as ``BertForTokenClassificationWithCRF``, as ``pickle`` does."""
    if name.endswith("ForTokenClassification" + _SUFFIX):
        return with_crf(getattr(transformers, name.removesuffix(_SUFFIX)))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
