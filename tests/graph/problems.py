"""Random small graphs, and their answers by a sum over all labellings."""

import itertools
import random
from dataclasses import dataclass
from math import inf

import torch

import gendisc_torch as gd
from gendisc_torch.chain.logspace import logsumexp


@dataclass
class Problem:
    unary: torch.Tensor
    factors: list
    mask: torch.Tensor | None = None

    @property
    def leaves(self):
        return [self.unary, *(scores for _, scores in self.factors)]

    def graph(self, device="cpu", *, leaves=None, **options):
        unary, *tables = leaves or self.leaves
        factors = [(scopes.to(device), own.to(device)) for (scopes, _), own in zip(self.factors, tables, strict=True)]
        mask = None if self.mask is None else self.mask.to(device)
        return gd.FactorGraph(unary.to(device), factors, mask=mask, **options)

    def loopy(self, engine, **options):
        return self.graph(engine.device, method="loopy", backend=engine.backend, **options)

    def enumerate(self):
        """Return all ``(labellings, variables)`` and their ``(batch, labellings)`` scores. A dropped label is 0."""
        batch, variables, states = self.unary.shape
        kept = torch.ones(batch, variables, dtype=torch.bool) if self.mask is None else self.mask
        labels = torch.tensor([own[::-1] for own in itertools.product(range(states), repeat=variables)]).long()
        scores = torch.zeros(batch, len(labels)).double()
        for variable in range(variables):
            alone = torch.zeros(len(labels)).where(labels[:, variable] == 0, -inf)
            scores = scores + self.unary[:, variable, labels[:, variable]].where(kept[:, variable, None], alone)
        for scopes, tables in self.factors:
            tables = tables.expand(batch, len(scopes), *[states] * scopes.shape[1])
            for index, scope in enumerate(scopes):
                picked = tables[(slice(None), index, *labels[:, scope].T)]
                scores = scores + picked.where(kept[:, scope].all(1, keepdim=True), 0)
        return labels, scores

    def answers(self):
        """Return the log partition, the marginals and the best score."""
        labels, scores = self.enumerate()
        value = logsumexp(scores, 1)
        probabilities = (scores - value.where(value != -inf, 0)[:, None]).exp()
        one_hot = (labels[..., None] == torch.arange(self.unary.shape[2])).double()
        marginals = torch.einsum("bl,lnk->bnk", probabilities, one_hot)
        return value, marginals if self.mask is None else marginals * self.mask[..., None], scores.amax(1)


def random_problem(
    seed, *, batch=2, variables=5, states=3, widest=3, tree=False, banned=0.0, holes=0.0, scale=1.0, whole=False
):
    """Draw groups with each way of sharing scores. With ``whole`` the scores are small integers, and so often tied."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def scores(*shape):
        values = torch.randn(shape, generator=generator, dtype=torch.float64) * scale
        values = (values * 0.6).round() if whole else values
        return values.where(torch.rand(shape, generator=generator) >= banned, -inf).requires_grad_()

    arities = [2] if widest == 2 else range(1, widest + 1)
    scopes, fresh = [], draw.sample(range(variables), variables)
    reached = fresh[:1]
    while len(reached) < variables if tree else len(scopes) < 2 * variables - 2:
        arity = draw.choice(arities)
        if tree and arity - 1 <= variables - len(reached):
            scopes.append(draw.sample([draw.choice(reached), *fresh[len(reached) :][: arity - 1]], arity))
            reached = fresh[: len(reached) + arity - 1]
        elif not tree and arity <= variables:
            scopes.append(draw.sample(range(variables), arity))
    factors = []
    for arity, half in itertools.product(arities, (0, 1)):
        own = torch.tensor([scope for scope in scopes if len(scope) == arity][half::2]).long().view(-1, arity)
        leading = draw.choice([(), (len(own),), (batch, len(own)), (batch, 1)])
        factors.append((own, scores(*leading, *[states] * arity)))
    mask = torch.rand(batch, variables, generator=generator) >= holes if holes else None
    return Problem(scores(batch, variables, states), factors, mask)


def close(actual, expected, tolerance=1e-8):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=tolerance, atol=tolerance, check_dtype=False)


def gradients(output, problem):
    """Return the gradients of a fixed random weighting of the finite outputs."""
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    total = (output.cpu().where(output.cpu().isfinite(), 0) * weights).sum() + sum(
        own[..., :0].sum() for own in problem.leaves
    )
    return torch.autograd.grad(total, problem.leaves, retain_graph=True)


def same_with_gradients(actual, expected, problem, tolerance=1e-8):
    close(actual, expected, tolerance)
    for mine, theirs in zip(gradients(actual, problem), gradients(expected, problem), strict=True):
        close(mine, theirs, tolerance)
