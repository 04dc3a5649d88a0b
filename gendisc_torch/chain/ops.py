"""What ``LinearChain`` computes with: each function picks the reference, an operator, or a quicker way on the CPU."""

from collections.abc import Sequence

from torch import Tensor

from gendisc_torch.chain import operators, shortcuts
from gendisc_torch.chain.backends import reference
from gendisc_torch.chain.backends.interface import Counts, Messages, Scores
from gendisc_torch.kernels.registration import needs_grad, needs_plain_torch


def scan(backend: str, scores: Scores, tags: Tensor | None, both: bool, maximum: bool) -> Messages:
    if backend == "reference" or needs_plain_torch():
        return reference.scan(scores, tags, both, maximum)
    return Messages(*operators.scan(*scores, tags, both, maximum, backend))


def pair_marginals(backend: str, scores: Scores) -> tuple[Tensor, Messages]:
    """Return the expected moves into each step but the first, and the scan's messages."""
    if scores.transitions.dim() == 3 and needs_grad(scores.transitions):
        scores = scores.by_step()  # so that autograd knows which row each step's gradient belongs to
    messages = scan(backend, scores, None, both=True, maximum=False)
    return operators.expect(backend, scores, messages, None, None, "step")[1], messages


def elbo(backend: str, p: Scores, q: Sequence[Tensor] | None) -> tuple[Tensor, Tensor]:
    """Return what ``reference.elbo`` does. The four scores in ``q`` have the shapes and dtype of those in ``p``."""
    if backend == "reference" or needs_plain_torch():
        return reference.elbo(p, q)
    other = q or (None,) * 4
    bound, log_partition, *_ = operators.elbo(*p, *other, needs_grad(*p[:4], *other), backend)
    return bound, log_partition.detach()


def trace(backend: str, scores: Scores, messages: Messages, noise: Tensor | None) -> Tensor:
    if backend == "reference" or needs_plain_torch():
        return reference.trace(scores, messages, noise)
    paths: Tensor = operators.trace(*scores, *messages, noise, backend)
    return paths


def trace_best(backend: str, scores: Scores, messages: Messages, n: int) -> tuple[Tensor, Tensor]:
    if backend == "reference" or needs_plain_torch():
        return reference.trace_best(scores, messages, n)
    paths, regrets = operators.trace_best(*scores, *messages, n, backend)
    return paths, regrets


def value(backend: str, scores: Scores, tags: Tensor | None = None) -> Tensor:
    """Return the log partition, less the score of the ``tags`` if there are any."""
    if (found := shortcuts.value(backend, scores, tags)) is not None:
        return found
    # A gradient will need the backward recursion, which costs least when it runs beside the forward one.
    both = backend != "reference" and not needs_plain_torch() and needs_grad(*scores[:4])
    return scan(backend, scores, tags, both, maximum=False).value


def marginals(backend: str, scores: Scores) -> Tensor:
    if (found := shortcuts.marginals(backend, scores)) is not None:
        return found
    return operators.expect(backend, scores, scan(backend, scores, None, True, False), None, None, "none")[0]


def smooth(backend: str, scores: Scores, weights: Tensor | None, counts: Counts) -> tuple[Tensor, ...]:
    """Return the log partition, and the marginals and table of ``expect``."""
    if found := shortcuts.smooth(backend, scores, weights, counts):
        return found
    messages = scan(backend, scores, None, both=True, maximum=False)
    return messages.value, *operators.expect(backend, scores, messages, None, weights, counts)


def decode(backend: str, scores: Scores) -> Tensor:
    """Return the best paths for scores that need no gradient."""
    if (paths := shortcuts.decode(backend, scores)) is not None:
        return paths
    return trace(backend, scores, scan(backend, scores, None, both=False, maximum=True), None)[0]
