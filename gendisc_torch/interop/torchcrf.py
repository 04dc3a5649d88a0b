"""A stand-in for pytorch-crf: replace ``from torchcrf import CRF`` by an import from this module."""

from typing import get_args

from torch import Tensor

from gendisc_torch.chain import LinearChain
from gendisc_torch.chain.reductions import Reduction
from gendisc_torch.models import crf


class CRF(crf.CRF):
    """pytorch-crf's class, with its arguments, errors, seeded initial values and ``state_dict``.

    Beyond the original, a mask may have any pattern and dtype, a tag of -100 drops its step, -inf is a
    legal score, and half-precision inputs are computed in float32.

    Args:
        num_tags: The number of tags.
        batch_first: Whether inputs are ``(batch, time, ...)``. By default they are ``(time, batch, ...)``.
    """

    def __init__(self, num_tags: int, batch_first: bool = False) -> None:
        super().__init__(num_tags)
        self.batch_first = batch_first

    def forward(  # type: ignore[override]
        self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None, reduction: Reduction = "sum"
    ) -> Tensor:
        """Return the log-likelihood of ``tags``, reduced by "none", "sum", "mean" or "token_mean"."""
        chain = self._chain(emissions, mask, tags)
        if reduction not in get_args(Reduction):
            raise ValueError(f"invalid reduction: {reduction}")
        return -chain.loss(self._batch_first(tags), reduction=reduction)

    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> list[list[int]]:  # type: ignore[override]
        """Return each sequence's best tags, one for each step that the mask keeps."""
        paths = self._chain(emissions, mask).decode()
        if mask is None:
            return paths.tolist()
        kept = self._batch_first(mask).bool()
        return [
            path[steps].tolist() for path, steps in zip(paths.numpy(force=True), kept.numpy(force=True), strict=True)
        ]

    def _batch_first(self, tensor: Tensor) -> Tensor:
        return tensor if self.batch_first else tensor.transpose(0, 1)

    def _chain(self, emissions: Tensor, mask: Tensor | None, tags: Tensor | None = None) -> LinearChain[Tensor]:
        # Programs may match on these messages, so they are pytorch-crf's.
        if emissions.dim() != 3:
            raise ValueError(f"emissions must have dimension of 3, got {emissions.dim()}")
        if emissions.shape[2] != self.num_tags:
            raise ValueError(f"expected last dimension of emissions is {self.num_tags}, got {emissions.shape[2]}")
        for name, given in (("tags", tags), ("mask", mask)):
            if given is not None and given.shape != emissions.shape[:2]:
                shapes = f"{tuple(emissions.shape[:2])} and {tuple(given.shape)}"
                raise ValueError(f"the first two dimensions of emissions and {name} must match, got {shapes}")
        return super().forward(self._batch_first(emissions), mask=None if mask is None else self._batch_first(mask))
