"""The objective of a linear model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gendisc_torch.fitting import curvature, lbfgs
from gendisc_torch.fitting.design import Design, Loss, Shortcut, product
from gendisc_torch.fitting.report import FitReport


class LinearObjective:
    """``loss + l2 / 2 |weight, others|^2`` as a function of one flat point, whose bias is that for centred columns.

    Args:
        design: The inputs.
        loss: The summed loss.
        start: The ``(scores, features)`` weight, the bias and any others, from which to begin.
        l2: The weight of that penalty.
        l1: That of |weight, others|_1, which :meth:`solve` adds.
        support: For each of them, booleans that say which entries are free. The others are 0.
        shortcut: Gives the loss and its gradient faster than autograd, if there are no others.
    """

    def __init__(
        self,
        design: Design,
        loss: Loss,
        start: Sequence[Tensor],
        l2: float,
        l1: float,
        support: Sequence[Tensor] | None = None,
        shortcut: Shortcut | None = None,
    ) -> None:
        self.design, self.loss, self.l2, self.dtype = design, loss, l2, design.x.dtype
        weight, bias, *others = (part.detach().double() for part in start)
        self.shapes = [weight.T.shape, bias.shape, *(other.shape for other in others)]
        self.sizes = [shape.numel() for shape in self.shapes]
        self.free = None if support is None else _flatten([support[0].T, *support[1:]]).nonzero()[:, 0]
        self.l1, self.shortcut, self.sparse = l1, shortcut, l1 > 0 or support is not None
        self.symmetric = not self.sparse and len(weight) == len(bias) > 1
        weight = self._balance(weight.T)
        self.start = self._pack([weight, bias + design.mean.double() @ weight[:, : len(bias)], *others]).to(self.dtype)
        self.penalized = self._spread(1, 0, 1)
        self.variance, self.refined = 0.0, False  # the typical p (1 - p), and whether each row's has replaced it
        self.cosines: Tensor | None = None
        self.blocks: tuple[Tensor, Tensor] | None = None

    def solve(self, options: lbfgs.Options) -> tuple[list[Tensor], FitReport]:
        """Return the weight, bias and others at the minimum."""
        if options.max_iter < 0 or not options.tol >= 0:
            raise ValueError(f"expected max_iter and tol of at least 0, got {options.max_iter} and {options.tol}")
        point, report = lbfgs.minimize(self, self.start, self.l1 * self.penalized if self.l1 else None, options)
        weight, bias, *others = self._unpack(point)
        return [weight.T, bias - self.design.mean.double() @ weight[:, : len(bias)].double(), *others], report

    def __call__(self, point: Tensor) -> tuple[Tensor, Tensor]:
        if self.shortcut is not None:
            value, table = self.shortcut(self._table(self._uncentred(point)))
            gradient = table.view(-1)
        else:
            value, errors, *others = self._differentiate(point)
            gradient = self._pack([product(self.design.columns, errors), errors[:, : self.sizes[1]].sum(0), *others])
        if self.design.rest is not None:
            table = self._table(gradient)
            table[:-1].addr_(self.design.rest, table[-1], alpha=-1)
        weights = point * self.penalized
        norm = torch.linalg.vector_norm(weights, dtype=torch.float64)
        return self.l2 / 2 * norm * norm + value, gradient.add_(weights, alpha=self.l2)

    def precondition(self, vector: Tensor) -> Tensor:
        if self.blocks is None:
            return vector * self.diagonal
        (scales, inverses), flat, result = self.blocks, self._expand(vector), self._expand(vector * self.diagonal)
        size = len(scales) * self.shapes[0][1]  # the weight, and the bias if the blocks include it
        scaled = self._balance(flat[:size].view(len(scales), -1)) * scales
        mixed = inverses[0] @ scaled if len(inverses) == 1 else (scaled.T[:, None] @ inverses)[:, 0].T
        result[:size] = self._balance(mixed * scales).flatten()
        return self._pack([result])

    def adapt(self, iteration: int, point: Tensor, value: float) -> None:
        design, scores = self.design, self.shapes[0][1]
        labels = self.sizes[1] or scores  # any further scores are for pairs of labels
        variance = min(0.25, min(max(value / design.total, 1e-30), 1) / max(labels, 2))
        if curvature.correlations_due(design, iteration):
            self.cosines, self.variance = curvature.correlations(design), 0.0
        if not 0.5 < self.variance / variance < 2:
            self.variance, (columns, bias) = variance, curvature.diagonal(design, scores, variance, self.l2)
            self.diagonal = self._spread(1 / columns[:, None], 1 / bias, 1 / (bias / labels**0.5 + self.l2))
            if self.cosines is not None and not self.refined:
                self.blocks = curvature.invert(curvature.shared_block(self.cosines, columns, self.l2), self.dtype)
        if curvature.blocks_due(design, scores, iteration):
            errors = self._differentiate(point)[1]
            blocks = curvature.own_blocks(design, errors, self.l2, with_bias=self.sizes[1] == scores)
            if self.sparse:  # weights that are held at 0 must not be counted on to move
                moving = self._expand(point)[: blocks.shape[1] * scores].view(-1, scores).T != 0
                blocks = (blocks * moving[..., None] * moving[:, None]).diagonal_scatter(
                    blocks.diagonal(0, 1, 2), 0, 1, 2
                )
            self.blocks, self.refined = curvature.invert(blocks, self.dtype), True

    def _differentiate(self, point: Tensor) -> tuple[Tensor, ...]:
        return self.design.differentiate(self.loss, *self._unpack(self._uncentred(point)))

    def _uncentred(self, point: Tensor) -> Tensor:
        """Return the point with the bias for the design's ``rows``, which keep the rest of their means."""
        if self.design.rest is not None:
            table = self._table(point := point.clone())
            table[-1].addmv_(table[:-1].T, self.design.rest, alpha=-1)
        return point

    def _table(self, point: Tensor) -> Tensor:
        """View the weight with the bias as its last row, in a model with a bias for each score and no support."""
        return point[: self.sizes[0] + self.sizes[1]].view(-1, self.sizes[1])

    def _balance(self, table: Tensor) -> Tensor:
        """Take off the mean over the scores, where the optimum has none: it changes no loss, and L2 only counts it."""
        return table - table.mean(-1, keepdim=True) if self.symmetric else table

    def _expand(self, point: Tensor) -> Tensor:
        return point if self.free is None else point.new_zeros(sum(self.sizes)).index_copy_(0, self.free, point)

    def _pack(self, parts: Sequence[Tensor]) -> Tensor:
        return _flatten(parts) if self.free is None else _flatten(parts)[self.free]

    def _unpack(self, point: Tensor) -> list[Tensor]:
        parts = self._expand(point).split_with_sizes(self.sizes)
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def _spread(self, weight: Tensor | float, bias: float, others: float) -> Tensor:
        """Return a point with the given value in each of its parts."""
        values = [weight, bias, *[others] * len(self.shapes[2:])]
        parts = [torch.as_tensor(value, dtype=self.dtype, device=self.start.device) for value in values]
        return self._pack([part.expand(shape) for part, shape in zip(parts, self.shapes, strict=True)])


def _flatten(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.flatten() for part in parts])
