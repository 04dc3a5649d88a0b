"""The distribution over tag sequences that the HMM and the CRF share."""

from dataclasses import dataclass
from math import inf, isnan
from typing import Any, Generic

import torch
from torch import Tensor

from gendisc_torch.chain import information, ops, portable
from gendisc_torch.chain.backends import reference
from gendisc_torch.chain.backends.interface import Counts, Messages, Scores
from gendisc_torch.chain.inputs import LIMIT, aligned_values, make_scores, step_tags
from gendisc_torch.chain.logspace import log_ratio
from gendisc_torch.chain.packed import Packed, Steps, like, register_container, visible
from gendisc_torch.chain.reductions import Reduction, reduce_rows
from gendisc_torch.checks import detached, exports_onnx, readable, require, require_labels, require_shape
from gendisc_torch.kernels import BackendName, choose
from gendisc_torch.kernels.registration import needs_grad, needs_plain_torch


@dataclass(init=False, repr=False, eq=False)  # DDP looks for an output's tensors in dataclasses, and not in pytrees
class LinearChain(Generic[Steps]):
    """A batch of distributions over tag sequences, given by scores in natural logs.

    log p(y) = start[y[0]] + sum_t emissions[t, y[t]] + sum_t transitions[y[t - 1], y[t]] + end[y[-1]] - log Z.

    A score of -inf means impossible. A masked step does not exist: its neighbours join, and its scores and
    tag are never read. Results are float32, or float64 if any score is.

    Args:
        emissions: ``(batch, time, tags)``. If ``Packed``, results for each step are packed too, with steps first.
        transitions: ``(tags, tags)``, scoring i followed by j; ``(batch, tags, tags)`` for each row; or
            ``(batch or 1, time - 1, tags, tags)`` for each step, where index t - 1 leads into step t.
            Packed rows count as one for this: ``(1, steps - 1, tags, tags)``.
        start: ``(tags,)`` or ``(batch, tags)``, scoring a row's first tag.
        end: Likewise for its last tag.
        mask: ``(batch, time)`` of 0 and 1, in any dtype and pattern.
        lengths: ``(batch,)``, instead of ``mask``.
        backend: "reference", "numba" or "triton". By default the device decides.

    >>> chain = LinearChain(torch.tensor([[[1.0, 0], [0, 3], [2, 0]]]), torch.tensor([[1.0, -1], [0, 2]]))
    >>> chain.log_partition()
    tensor([7.8867])
    >>> chain.viterbi()
    (tensor([[1, 1, 0]]), tensor([7.]))
    """

    emissions: Steps
    transitions: Tensor
    start: Tensor
    end: Tensor
    mask: Tensor | None
    backend: BackendName

    def __init__(
        self,
        emissions: Steps,
        transitions: Tensor,
        *,
        start: Tensor | None = None,
        end: Tensor | None = None,
        mask: Tensor | None = None,
        lengths: Tensor | None = None,
        backend: BackendName | None = None,
    ) -> None:
        values, self.transitions, self.start, self.end, self.mask, _ = make_scores(
            emissions, transitions, start, end, mask, lengths
        )
        self.emissions = visible(emissions, values) if isinstance(emissions, Packed) else values
        self.backend = choose(backend, values.device)

    def log_partition(self) -> Tensor:
        """Return the ``(batch,)`` log of the sum of exp(score) over all paths."""
        return ops.value(self.backend, self._scores).to(self._dtype, copy=True)

    def log_prob(self, tags: Tensor | Packed) -> Tensor:
        """Return the ``(batch,)`` log-probability of ``tags``.

        Args:
            tags: ``(batch, time)`` integers, where -100 drops the step as a mask would. Or ``(batch, time, tags)``
                booleans, the tags allowed at each step: the probability is then summed over what they allow.
        """
        return 0.0 - self.loss(tags, reduction="none")  # unlike a negation, this gives 0.0 and not -0.0

    def loss(self, tags: Tensor | Packed, *, reduction: Reduction = "mean") -> Tensor:
        """Return ``-log_prob(tags)``: for each row, summed, or averaged over rows or over kept steps."""
        scores, given = self._scores, step_tags(self.emissions, tags, self._scores.num_tags)
        gold = None if given.dtype == torch.bool else given
        if gold is None:
            losses = 0.0 - log_ratio(ops.value(self.backend, self._restricted(given)), ops.value(self.backend, scores))
        else:
            losses = ops.value(self.backend, scores, gold)
            # A backend answers a tag out of range with NaN, which is cheaper to look for than the tag.
            if readable(losses) and not needs_plain_torch() and isnan(losses.numpy(force=True).sum()):
                require_labels(gold.where(scores.kept(), 0), scores.num_tags, "tags")
        return reduce_rows(losses, reduction, lambda: scores.kept(gold), self._dtype)

    def score(self, tags: Tensor | Packed) -> Tensor:
        """Return the ``(batch,)`` unnormalised score of ``tags``, summed over paths if they are sets."""
        scores, given = self._scores, step_tags(self.emissions, tags, self._scores.num_tags)
        if given.dtype == torch.bool:
            return ops.value(self.backend, self._restricted(given)).to(self._dtype, copy=True)
        require_labels(given.where(scores.kept(), 0), scores.num_tags, "tags")
        values = reference.path_scores(scores, given[None])[0]
        return values.where(values != -inf, -inf).to(self._dtype)

    def marginals(self) -> Steps:
        """Return ``(batch, time, tags)`` p(y[t] = j), zero where masked."""
        return like(self.emissions, ops.marginals(self.backend, self._scores))

    def pair_marginals(self) -> Steps:
        """Return ``(batch, time - 1, tags, tags)``: at index t - 1, p(the kept tag before t is i, y[t] = j)."""
        pairs, messages = ops.pair_marginals(self.backend, self._scores)
        if isinstance(self.emissions, Packed):
            return Packed(pairs[0, messages.previous[1:] >= 0], (self.emissions.lengths - 1).clamp(min=0))
        return pairs

    def filtered(self) -> Steps:
        """Return ``(batch, time, tags)`` p(y[t] = j) given only the scores up to step t, zero where masked."""
        messages = ops.scan(self.backend, self._scores, None, both=False, maximum=False)
        return like(self.emissions, reference.filtered_marginals(self._scores, messages))

    def forward_pass(self) -> tuple[Steps, Tensor, Tensor]:
        """Return :meth:`filtered`, :meth:`log_partition`, and the ``(batch, tags)`` log of the former at the last step.

        That keeps beliefs too small for a probability. It is -inf for a row with no steps.
        """
        scores = self._scores
        messages = ops.scan(self.backend, scores, None, both=False, maximum=False)
        filtered, value = reference.filtered_marginals(scores, messages), messages.value.to(self._dtype, copy=True)
        return like(self.emissions, filtered), value, reference.last_beliefs(scores, messages)

    def expected_counts(self, weights: Tensor | None = None) -> tuple[Tensor, Steps, Tensor, Tensor]:
        """Return :meth:`log_partition`, :meth:`marginals`, and the expected numbers of moves and of first tags.

        The last two are summed over rows, unless each has its own transitions. Transitions for each step are not taken.

        Args:
            weights: ``(batch,)``, by which each row's marginals and counts are multiplied.
        """
        scores = self._scores
        if scores.per_step:
            raise ValueError("with transitions for each step, use pair_marginals")
        if weights is not None:
            require_shape(weights, "weights", (scores.num_rows,))
        counts: Counts = "row" if scores.transitions.dim() == 3 else "total"
        value, marginals, table = ops.smooth(self.backend, scores, weights, counts)
        return value.to(self._dtype), like(self.emissions, marginals), table[..., :-2, :], table[..., -2, :]

    def decode(self) -> Steps:
        """Return the ``(batch, time)`` best tags, with -100 where masked or where a row has no possible path."""
        if exports_onnx():
            return like(self.emissions, portable.viterbi(self._constant())[0])
        return like(self.emissions, ops.decode(self.backend, self._constant()))

    def viterbi(self) -> tuple[Steps, Tensor]:
        """Return what :meth:`decode` does, and each path's unnormalised score.

        Ties go to the lowest last tag, then to the lowest tag before it, and so on.
        """
        if exports_onnx():
            tags, best = portable.viterbi(self._constant())
            return like(self.emissions, tags), best
        scores, messages = self._constant_scan(maximum=True)
        paths = ops.trace(self.backend, scores, messages, None)
        return like(self.emissions, paths[0]), self._path_scores(paths, messages.value[None])[0]

    def topk(self, n: int) -> tuple[Steps, Tensor]:
        """Return the ``(n, batch, time)`` best paths in order, and their ``(n, batch)`` unnormalised scores.

        Where a row has fewer than ``n`` possible paths, the rest have tags of -100 and a score of -inf.
        """
        if not 1 <= n <= LIMIT:
            raise ValueError(f"expected n between 1 and {LIMIT}, got {n}")
        scores, messages = self._constant_scan(maximum=True)
        paths, regrets = ops.trace_best(self.backend, scores, messages, n)
        return self._wrap_paths(paths), self._path_scores(paths, messages.value - regrets)

    def sample(self, n: int, *, generator: torch.Generator | None = None) -> Steps:
        """Return ``(n, batch, time)`` exact draws, with -100 as in :meth:`decode`."""
        if n < 1:
            raise ValueError(f"expected n of at least 1, got {n}")
        scores, messages = self._constant_scan(maximum=False)
        noise = torch.rand(n, *scores.steps, generator=generator, dtype=self._dtype, device=scores.emissions.device)
        return self._wrap_paths(ops.trace(self.backend, scores, messages, noise))

    def entropy(self) -> Tensor:
        """Return the ``(batch,)`` entropy in nats."""
        return information.entropy(self.backend, self._scores).to(self._dtype)

    def kl(self, other: "LinearChain[Steps]") -> Tensor:
        """Return the ``(batch,)`` divergence KL(self || other), for chains over the same steps and tags."""
        mine, theirs = self._scores, other._scores
        require_shape(
            aligned_values(self.emissions, other.emissions), "the other chain's emissions", mine.emissions.shape
        )
        if mine.mask is not theirs.mask:
            require(mine.kept() == theirs.kept(), theirs.kept(), "the other chain's mask", "the masks must be equal")
        return information.divergence(self.backend, mine, theirs).to(torch.promote_types(self._dtype, other._dtype))

    def __repr__(self) -> str:
        return f"LinearChain(emissions of shape {tuple(self._scores.emissions.shape)}, backend={self.backend!r})"

    @property
    def _scores(self) -> Scores:
        given = self.emissions
        values, offsets = (given.values, given.offsets) if isinstance(given, Packed) else (given, None)
        return Scores(values, self.transitions, self.start, self.end, self.mask, offsets)

    @property
    def _dtype(self) -> torch.dtype:
        return self.transitions.dtype

    def _restricted(self, allowed: Tensor) -> Scores:
        return self._scores._replace(emissions=self._scores.emissions.where(allowed, -inf).contiguous())

    def _constant(self) -> Scores:
        scores = self._scores
        emissions, transitions, start, end = map(Tensor.detach if needs_plain_torch() else detached, scores[:4])
        return Scores(emissions, transitions, start, end, scores.mask, scores.offsets)

    def _constant_scan(self, maximum: bool) -> tuple[Scores, Messages]:
        scores = self._constant()
        return scores, ops.scan(self.backend, scores, None, False, maximum)

    def _path_scores(self, paths: Tensor, values: Tensor) -> Tensor:
        """Return the scores that the scan found for ``paths``, summed afresh if they must have a gradient."""
        if needs_grad(*self._scores[:4]) or needs_plain_torch():
            values = reference.path_scores(self._scores, paths).where(values.isfinite(), values.detach())
        return values.to(self._dtype)

    def _wrap_paths(self, paths: Tensor) -> Steps:
        return like(self.emissions, paths.T if isinstance(self.emissions, Packed) else paths)


def _flatten(chain: LinearChain[Any]) -> tuple[list[Any], Any]:
    """A missing mask is left out, because a leaf must be a tensor for ``vmap`` and for ``tree_map``."""
    masks = [] if chain.mask is None else [chain.mask]
    return [chain.emissions, chain.transitions, chain.start, chain.end, *masks], chain.backend


def _unflatten(children: Any, backend: BackendName) -> LinearChain[Any]:
    """The leaves may be any objects, so nothing is checked."""
    chain: LinearChain[Any] = object.__new__(LinearChain)
    chain.emissions, chain.transitions, chain.start, chain.end, *masks = children
    chain.mask, chain.backend = masks[0] if masks else None, backend
    return chain


register_container(LinearChain, _flatten, _unflatten)
