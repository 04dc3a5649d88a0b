"""A small neural tagger: a CRF on top of a bidirectional LSTM."""

from torch import Tensor, nn

from gendisc_torch import matrices
from gendisc_torch.chain import LinearChain, Packed, TagConstraints
from gendisc_torch.chain.packed import Steps
from gendisc_torch.layer import Layer
from gendisc_torch.models.crf import CRF
from gendisc_torch.models.tagger import Tagger


class _Embedding(Layer, nn.EmbeddingBag):
    def _initialize(self, name: str, tensor: Tensor) -> None:
        nn.init.normal_(tensor, std=0.1)


class BiLSTMCRF(Tagger):
    """Embeds each word as the sum of its features' vectors, so that a new word is known by its affixes and shape.

    It takes ``Packed`` sparse features, such as those of ``data.TokenVectorizer``.

    Args:
        num_features: The number of features of a word.
        num_tags: The number of tags.
        hidden_size: The size of the embedding, and of the LSTM in each direction.
        dropout: The share of features, and of the LSTM's outputs, that training drops.
        constraints: Moves to rule out.
    """

    def __init__(
        self,
        num_features: int,
        num_tags: int,
        *,
        hidden_size: int = 100,
        dropout: float = 0.3,
        constraints: TagConstraints | None = None,
    ) -> None:
        super().__init__()
        self.embedding = _Embedding(num_features, hidden_size, mode="sum", include_last_offset=True)
        self.lstm = nn.LSTM(hidden_size, hidden_size, batch_first=True, bidirectional=True)
        self.dropout, self.output = nn.Dropout(dropout), nn.Linear(2 * hidden_size, num_tags)
        self.crf = CRF(num_tags, constraints=constraints)

    def chain(self, x: Steps, mask: Tensor | None) -> LinearChain[Steps]:
        if not isinstance(x, Packed) or not matrices.is_sparse(x.values):
            raise TypeError("BiLSTMCRF takes Packed sparse features")
        offsets, features, counts = matrices.Rows.of(x.values)
        words = self.embedding(features, offsets, self.dropout(counts.to(self.embedding.weight.dtype)))
        if len(words):
            sentences = nn.utils.rnn.pack_sequence([own for own in x.with_values(words).unbind() if len(own)], False)
            states, lengths = nn.utils.rnn.pad_packed_sequence(self.lstm(sentences)[0], batch_first=True)
            words = states[Packed(words, lengths).mask()]
        chain: LinearChain[Steps] = self.crf(
            x.with_values(self.output(self.dropout(words.view(-1, self.output.in_features))))
        )
        return chain
