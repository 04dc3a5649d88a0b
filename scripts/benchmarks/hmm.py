"""HMMs beside hmmlearn and pomegranate: ten steps of Baum-Welch from one start, decoding, and smoothing.

A size is sequences, length, states, and features or symbols. hmmlearn runs on the host.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from racing import OURS, Contender, Race, Work, largest_difference, share_that_differ
from torch import Tensor

import gendisc_torch as gd
from gendisc_torch.emissions import Categorical, Emission, Gaussian, Poisson

STEPS = 10
HEADLINE = "256,1000,16,8"
TARGETS: dict[str, dict[str, dict[str, float]]] = {
    "cpu": {"Baum-Welch": {"hmmlearn": 3}, "decoding": {"hmmlearn": 2}},
    "cuda": {"Baum-Welch": {"pomegranate": 50}},
}
SIZES = {
    "Gaussian": ["1,300,3,1", "20,200,5,3", "1,100000,4,2", HEADLINE],
    "full Gaussian": ["1,300,3,2", "64,500,8,6"],
    "Poisson": ["1,107,3,1", "50,400,6,4"],
    "categorical": ["1,48502,2,4", "2000,20,17,1000"],
}


class Problem:
    """Data drawn from a model whose states last about ten steps. Every library starts from that model."""

    def __init__(self, kind: str, size: str, device: str) -> None:
        torch.manual_seed(0)
        self.kind, self.device = kind, device
        self.rows, self.length, self.states, self.width = map(int, size.split(","))
        self.start = torch.ones(self.states, dtype=torch.float64) / self.states
        self.moves = 0.9 * torch.eye(self.states, dtype=torch.float64) + 0.1 * self.start
        self.moves /= self.moves.sum(1, keepdim=True)
        self.table = torch.randn(self.states, self.width, dtype=torch.float64)
        self.table = {"Poisson": 10 * self.table.div(2).exp(), "categorical": self.table.softmax(1)}.get(
            kind, self.table
        )
        ones = torch.ones_like(self.table)
        self.covariances = ones.diag_embed() if kind == "full Gaussian" else ones
        self.x = self.model().sample(self.rows, self.length)[0]

    def model(self) -> gd.HMM:
        emission: Emission
        if self.kind in ("Gaussian", "full Gaussian"):
            emission = Gaussian.from_moments(self.table, self.covariances)
        else:
            emission = (Poisson.from_rates if self.kind == "Poisson" else Categorical.from_probabilities)(self.table)
        return gd.HMM.from_probabilities(emission, self.start, self.moves).to(self.device)


def gendisc(step: str, problem: Problem) -> Contender:
    model, x = problem.model(), problem.x
    if step == "Baum-Welch":
        return Contender(
            lambda: problem.model().fit(x, max_iter=STEPS, tol=0), lambda fitted: fitted.transition_probabilities
        )
    return Contender(lambda: model.decode(x) if step == "decoding" else model(x).marginals())


def hmmlearn(step: str, problem: Problem) -> Contender:
    """In its faster scaling mode, without its priors."""
    from hmmlearn import hmm

    options = {"n_iter": STEPS, "tol": -torch.inf, "init_params": "", "implementation": "scaling"}

    def make() -> Any:
        table = problem.table.numpy().copy()
        if problem.kind == "categorical":
            model = hmm.CategoricalHMM(problem.states, n_features=problem.width, **options)
            model.emissionprob_ = table
        elif problem.kind == "Poisson":
            model = hmm.PoissonHMM(problem.states, **options)
            model.lambdas_ = table
        else:
            model = hmm.GaussianHMM(
                problem.states, "diag" if problem.kind == "Gaussian" else "full", covars_prior=0, **options
            )
            model.means_, model.covars_ = table, problem.covariances.numpy()
        model.startprob_, model.transmat_ = problem.start.numpy(), problem.moves.numpy()
        return model

    x, lengths = problem.x.reshape(problem.rows * problem.length, -1).cpu(), [problem.length] * problem.rows
    array, model = (x.double() if problem.kind in ("Gaussian", "full Gaussian") else x.long()).numpy(), make()
    if step == "Baum-Welch":
        return Contender(lambda: make().fit(array, lengths), lambda fitted: fitted.transmat_)
    solve = model.predict if step == "decoding" else model.predict_proba
    return Contender(
        lambda: solve(array, lengths), lambda found: found.reshape(problem.rows, problem.length, *found.shape[1:])
    )


def pomegranate(step: str, problem: Problem) -> Contender | None:
    """It loops over time in Python, so it is left out of single long sequences. It learns an end state as well."""
    from pomegranate.distributions import Normal
    from pomegranate.hmm import DenseHMM

    if problem.kind != "Gaussian" or problem.length > 2000:
        return None

    def make() -> Any:
        emissions = [Normal(mean.float(), torch.ones(problem.width), covariance_type="diag") for mean in problem.table]
        ends = problem.start.float()
        model = DenseHMM(emissions, problem.moves.float(), problem.start.float(), ends)
        return model.to(problem.device)

    def fit() -> Any:
        model = make()
        for _ in range(STEPS):  # its own loop cannot be kept from stopping early
            model.summarize(problem.x)
            model.from_summaries()
        return model

    if step == "Baum-Welch":
        return Contender(fit, lambda fitted: fitted.edges.softmax(1))
    return Contender(
        functools.partial(getattr(make(), "viterbi" if step == "decoding" else "predict_proba"), problem.x)
    )


def gendisc_afresh(problem: Problem) -> Contender:
    """Four restarts from its own guesses, each until a step gains under 0.01, which is hmmlearn's default."""
    kind = Poisson if problem.kind == "Poisson" else Gaussian
    return Contender(
        lambda: gd.HMM(kind(problem.width, problem.states)).to(problem.device).fit(problem.x, tol=0.01, seed=0),
        lambda fitted: [fitted.fit_report.objective],
    )


def hmmlearn_afresh(problem: Problem) -> Contender:
    from hmmlearn import hmm

    kind, x = hmm.PoissonHMM if problem.kind == "Poisson" else hmm.GaussianHMM, problem.x[0].double().numpy(force=True)
    make = functools.partial(kind, problem.states, n_iter=1000, implementation="scaling")
    return Contender(
        lambda: [make(random_state=seed).fit(x) for seed in range(4)], lambda fits: [max(fit.score(x) for fit in fits)]
    )


def likelier(theirs: Tensor, ours: Tensor) -> Tensor:
    return (theirs - ours).clamp(min=0) / ours.abs()


def races(device: str) -> Iterator[Race]:
    for kind, sizes in SIZES.items():
        for size in sizes:
            make = functools.partial(Problem, kind, size, device)
            rows, length, states, width = map(int, size.split(","))
            # A step scores and counts each feature in each state, and makes three passes over the chain, in float64.
            work = Work(STEPS * rows * length * width * 4, STEPS * rows * length * states * (6 * width + 6 * states))
            for step in ("Baum-Welch", "decoding", "smoothing"):
                peers = {OURS: gendisc, "hmmlearn": hmmlearn, "pomegranate": pomegranate}
                headline = size == HEADLINE and step == "Baum-Welch"
                yield Race(
                    f"{kind} {step}",
                    size,
                    make,
                    {name: functools.partial(enter, step) for name, enter in peers.items()},
                    share_that_differ if step == "decoding" else largest_difference,
                    targets=TARGETS[device].get(step, {}),
                    work=work if headline else None,
                    chart="Baum-Welch" if headline else None,
                )
            if kind in ("Gaussian", "Poisson") and size == sizes[0]:
                entrants = {OURS: gendisc_afresh, "hmmlearn": hmmlearn_afresh}
                yield Race(f"{kind} fit, four restarts", size, make, entrants, likelier)
