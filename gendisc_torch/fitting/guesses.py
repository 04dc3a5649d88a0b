"""Where EM starts: a first guess at which observations belong to which class.

A guess gives each class some rows of its own, and a little of all the others so that nothing starts impossible.
Any emission can be fitted to that. Draws come from a CPU generator, so a seed gives one guess on every device.
"""

import math
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from gendisc_torch import matrices
from gendisc_torch.emissions import Emission
from gendisc_torch.fitting.observations import Observations

_SEEDS = 8  # rows scattered to each class where k-means cannot be used
_LLOYD_STEPS = 10


class Guess(NamedTuple):
    weights: Tensor  # (rows, classes) float64
    dwell: float  # how many steps a chain stays in a state


class _Seeds(NamedTuple):
    rows: Tensor
    classes: Tensor
    background: float  # the share of a class's weight that comes from all the data
    dwell: float = 1.0


def guess(emission: Emission, data: Observations, restart: int, generator: Generator, *, in_order: bool) -> Guess:
    """Return the guess for one restart.

    Restarts on sequences take turns. Some group observations by their values; others take long or short stretches
    of time, which finds states that last but look alike. With ``in_order`` the states can only follow one another.
    """
    rows, count, device = data.num_rows, emission.num_classes, data.x.device
    chosen, points = _sample(emission, data, generator)
    turn = (restart - (points is None)) % 4  # short stretches are the best single bet where k-means is not to be had
    if in_order and data.lengths is not None:
        seeds = _segments(data.lengths.cpu(), count, restart, generator)
    elif turn % 2 and data.lengths is not None:
        seeds = _stretches(rows, count, 0.7 if turn == 1 else 0.35, generator)
    elif points is None:
        classes = torch.arange(count).repeat_interleave(_SEEDS)
        seeds = _Seeds(torch.randint(rows, classes.shape, generator=generator), classes, 0.5)
    else:  # Lloyd's steps would take every restart to much the same place, so only the first gets them
        seeds = _Seeds(chosen, k_means(points, count, 0 if restart else _LLOYD_STEPS, generator), 1e-3)
    # Unequal weights keep two classes apart even if they were seeded with the same values.
    jitter = torch.rand(len(seeds.rows), dtype=torch.float64, generator=generator) + 0.5
    weights = torch.full((rows, count), seeds.background / count, dtype=torch.float64, device=device)
    own = jitter * ((1 - seeds.background) * rows / len(jitter))
    weights.index_put_((seeds.rows.to(device), seeds.classes.to(device)), own.to(device), accumulate=True)
    if (allowed := data.allowed(count)) is not None:  # labels outweigh the guess, which adds a tenth of a row a class
        weights, known = weights * allowed, ~allowed.all(1, keepdim=True)
        weights = (weights / weights.sum(1, keepdim=True)).where(known, weights * (0.1 * count / rows))
    return Guess(weights if data.weights is None else weights * data.weights[:, None], seeds.dwell)


def _sample(emission: Emission, data: Observations, generator: Generator) -> tuple[Tensor, Tensor | None]:
    """Return some rows, and their standardised coordinates if the emission has any."""
    rows, size = data.num_rows, max(2048, 128 * emission.num_classes)
    chosen = torch.arange(rows) if rows <= size else torch.randint(rows, (size,), generator=generator).unique()
    kept = torch.zeros(rows, dtype=torch.bool).index_fill_(0, chosen, True).to(data.x.device)
    points = emission.coordinates(matrices.select_rows(data.x, kept))
    if points is None:
        return chosen, None
    points = points.cpu().double().nan_to_num(math.nan, math.nan, math.nan)  # the emission will name an infinity
    points = (points - points.nanmean(0)).nan_to_num(0)
    return chosen, (points / points.square().mean(0).sqrt()).nan_to_num(0)


def k_means(points: Tensor, count: int, steps: int, generator: Generator) -> Tensor:
    """Return each point's cluster, from greedy k-means++ (Arthur and Vassilvitskii, 2007) and Lloyd's ``steps``."""
    norms = points.square().sum(1)

    def distances(centers: Tensor) -> Tensor:
        return torch.addmm(centers.square().sum(1, keepdim=True) + norms, centers, points.T, alpha=-2).clamp_(min=0)

    chosen, nearest, odds = [], torch.full_like(norms, math.inf), torch.ones_like(norms)
    for index in range(count):
        trials = torch.multinomial(odds, 2 + int(math.log(count)) if index else 1, True, generator=generator)
        found = distances(points[trials]).minimum(nearest)
        best = int(found.sum(1).argmin())
        chosen.append(int(trials[best]))
        nearest = found[best]
        odds = nearest + 1e-30
    centers = points[chosen]
    labels = distances(centers).min(0).indices
    for _ in range(steps):
        sizes = labels.bincount(minlength=count)[:, None]
        centers = (torch.zeros_like(centers).index_add_(0, labels, points) / sizes).where(sizes > 0, centers)
        before, labels = labels, distances(centers).min(0).indices
        if torch.equal(before, labels):
            break
    return labels


def _stretches(rows: int, count: int, power: float, generator: Generator) -> _Seeds:
    """Seed each class with one stretch of time, as long as that ``power`` of its share of the steps."""
    length = math.ceil(max(rows / count, 1) ** power)
    firsts = torch.randint(rows - length + 1, (count, 1), generator=generator)
    return _Seeds((firsts + torch.arange(length)).flatten(), torch.arange(count).repeat_interleave(length), 0.1, length)


def _segments(lengths: Tensor, count: int, restart: int, generator: Generator) -> _Seeds:
    """Cut every sequence into one segment for each state: equal ones at first, then at random."""
    owners = torch.repeat_interleave(lengths)
    rows = torch.arange(len(owners))
    progress = (rows - (lengths.cumsum(0) - lengths)[owners]).double() / lengths[owners]
    spans = 1 + torch.rand(count, dtype=torch.float64, generator=generator) * (4 if restart else 0)
    classes = torch.bucketize(progress, spans.cumsum(0)[:-1] / spans.sum(), right=True)
    return _Seeds(rows, classes, 1e-3, max(len(rows) / int(lengths.count_nonzero()) / count, 2))
