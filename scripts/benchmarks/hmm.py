"""Time HMMs beside hmmlearn and pomegranate: ten steps of Baum-Welch from one start, decoding, and smoothing."""

import argparse
import functools
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from racing import Contender, Race, largest_difference, make_parser, report, share_that_differ

import gendisc_torch as gd
from gendisc_torch.emissions import Categorical, Emission, Gaussian, Poisson

STEPS = 10
SIZES = {  # sequences, length, states, and features or symbols
    "diag": ["1,300,3,1", "20,200,5,3", "1,100000,4,2", "256,1000,16,8"],
    "full": ["1,300,3,2", "64,500,8,6"],
    "poisson": ["1,107,3,1", "50,400,6,4"],
    "symbols": ["1,48502,2,4", "2000,20,17,1000"],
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
        self.table = {"poisson": 10 * self.table.div(2).exp(), "symbols": self.table.softmax(1)}.get(kind, self.table)
        ones = torch.ones_like(self.table)
        self.covariances = ones.diag_embed() if kind == "full" else ones
        self.x = self.model().cpu().sample(self.rows, self.length)[0].to(device)

    def model(self) -> gd.HMM:
        emission: Emission
        if self.kind in ("diag", "full"):
            emission = Gaussian.from_moments(self.table, self.covariances)
        else:
            emission = (Poisson.from_rates if self.kind == "poisson" else Categorical.from_probabilities)(self.table)
        return gd.HMM.from_probabilities(emission, self.start, self.moves).to(self.device)


def gendisc(problem: Problem, step: str) -> Contender:
    model, x = problem.model(), problem.x
    if step == "fit":
        return Contender(
            lambda: problem.model().fit(x, max_iter=STEPS, tol=0), lambda fitted: fitted.transition_probabilities
        )
    return Contender(lambda: model.decode(x) if step == "decode" else model(x).marginals())


def hmmlearn(problem: Problem, step: str) -> Contender:
    """In its faster scaling mode, without its priors."""
    from hmmlearn import hmm

    options = {"n_iter": STEPS, "tol": -torch.inf, "init_params": "", "implementation": "scaling"}

    def make() -> Any:
        table = problem.table.numpy().copy()
        if problem.kind == "symbols":
            model = hmm.CategoricalHMM(problem.states, n_features=problem.width, **options)
            model.emissionprob_ = table
        elif problem.kind == "poisson":
            model = hmm.PoissonHMM(problem.states, **options)
            model.lambdas_ = table
        else:
            model = hmm.GaussianHMM(problem.states, problem.kind, covars_prior=0, **options)
            model.means_, model.covars_ = table, problem.covariances.numpy()
        model.startprob_, model.transmat_ = problem.start.numpy(), problem.moves.numpy()
        return model

    x, lengths = problem.x.reshape(problem.rows * problem.length, -1).cpu(), [problem.length] * problem.rows
    array, model = (x.double() if problem.kind in ("diag", "full") else x.long()).numpy(), make()
    if step == "fit":
        return Contender(lambda: make().fit(array, lengths), lambda fitted: fitted.transmat_)
    solve = model.predict if step == "decode" else model.predict_proba
    return Contender(
        lambda: solve(array, lengths), lambda found: found.reshape(problem.rows, problem.length, *found.shape[1:])
    )


def pomegranate(problem: Problem, step: str) -> Contender | None:
    """It loops over time in Python, so it is left out of single long sequences. It learns an end state as well."""
    from pomegranate.distributions import Normal
    from pomegranate.hmm import DenseHMM

    if problem.kind != "diag" or problem.length > 2000:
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

    if step == "fit":
        return Contender(fit, lambda fitted: fitted.edges.softmax(1))
    return Contender(functools.partial(getattr(make(), "viterbi" if step == "decode" else "predict_proba"), problem.x))


def races(arguments: argparse.Namespace) -> Iterator[Race]:
    for kind in arguments.tasks:
        for size in arguments.sizes or SIZES[kind]:
            problem = Problem(kind, size, arguments.device)
            for step in ("fit", "decode", "smooth"):
                entrants = {
                    peer.__name__: functools.partial(peer, problem, step) for peer in (gendisc, hmmlearn, pomegranate)
                }
                yield Race(
                    f"{kind} {step}", size, entrants, share_that_differ if step == "decode" else largest_difference
                )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*did not converge")
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    parser = make_parser(__doc__, list(SIZES))
    parser.add_argument("--sizes", nargs="+", metavar="B,T,K,D")
    arguments = parser.parse_args()
    report(races(arguments), arguments)
