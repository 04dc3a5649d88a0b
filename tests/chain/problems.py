"""Random chains, and their distribution by enumeration."""

import itertools
from dataclasses import dataclass, replace
from math import inf, nan

import torch

import gendisc_torch as gd


@dataclass
class Problem:
    emissions: torch.Tensor
    transitions: torch.Tensor
    start: torch.Tensor
    end: torch.Tensor
    mask: torch.Tensor

    @property
    def scores(self):
        return self.emissions, self.transitions, self.start, self.end

    def chain(self, backend):
        return gd.LinearChain(
            self.emissions, self.transitions, start=self.start, end=self.end, mask=self.mask, backend=backend
        )

    def to(self, device="cpu", dtype=None):
        return Problem(
            *(score.detach().to(device, dtype).requires_grad_() for score in self.scores), self.mask.to(device)
        )

    def gradients(self, outputs):
        """Return the gradients of a fixed, uneven sum of the finite outputs."""
        weights = torch.arange(outputs.numel()).reshape(outputs.shape).cos().to(outputs)
        found = torch.autograd.grad(outputs, self.scores, weights, allow_unused=True, materialize_grads=True)
        return [gradient.cpu().double() for gradient in found]

    def with_rubbish(self):
        """Put NaN wherever a masked step would be scored."""
        transitions = self.transitions
        if transitions.dim() == 4 and len(transitions) == len(self.mask):
            transitions = transitions.where(self.mask[:, 1:, None, None], nan)
        return replace(self, emissions=self.emissions.where(self.mask[..., None], nan), transitions=transitions)


KINDS = ["shared", "row", "step", "shared step", "row start"]


def random_problem(batch, length, tags, kind="shared", *, scale=1.0, holes=0.3, banned=0.0, whole=False, seed=0):
    """Draw float64 scores that float32 holds exactly. Whole-number scores give many ties."""
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        scores = torch.randn(shape, generator=generator) * scale
        return (
            (scores.round() if whole else scores)
            .double()
            .masked_fill(torch.rand(shape, generator=generator) < banned, -inf)
        )

    moves = max(length - 1, 0)
    leading = {"row": (batch,), "step": (batch, moves), "shared step": (1, moves)}.get(kind, ())
    start, end = draw(*[batch] * (kind in ("step", "row start")), tags), draw(*[batch] * (kind == "row"), tags)
    mask = torch.rand(batch, length, generator=generator) >= holes
    return Problem(draw(batch, length, tags), draw(*leading, tags, tags), start, end, mask).to()


def enumerate_row(problem, row):
    """Return every path of a row, -100 where masked, and its score. The last tag varies slowest, as ties are ranked."""
    batch, length, count = problem.emissions.shape
    times = problem.mask[row].nonzero()[:, 0].tolist()
    tags = torch.tensor([path[::-1] for path in itertools.product(range(count), repeat=len(times))], dtype=torch.long)
    moves = problem.transitions[:, None] if problem.transitions.dim() == 3 else problem.transitions
    moves = moves.expand(batch, max(length - 1, 0), count, count)[row]
    scores = problem.emissions[row, :0].sum().expand(len(tags))
    for index, time in enumerate(times):
        scores = scores + problem.emissions[row, time, tags[:, index]]
        if index == 0:
            scores = scores + problem.start.expand(batch, count)[row, tags[:, 0]]
        else:
            scores = scores + moves[time - 1, tags[:, index - 1], tags[:, index]]
    if times:
        scores = scores + problem.end.expand(batch, count)[row, tags[:, -1]]
    paths = torch.full((len(tags), length), -100)
    paths[:, times] = tags
    possible = scores > -inf
    return paths[possible], scores[possible]


def close(actual, expected, tolerance=1e-9):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            close(*pair, tolerance)
    else:
        actual, expected = actual.detach().cpu().double(), torch.as_tensor(expected).detach().cpu().double()
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
