"""One problem, and each library's fastest way to solve it.

An answer is the emissions' gradient, the marginals or the paths, for the first rows or for all.
"""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from racing import Contender
from torch import Tensor

import gendisc_torch as gd
from gendisc_torch.interop import torchcrf as stand_in


class Problem:
    """Random scores. The transitions are normalised and the end scores zero, so that HMM libraries can take them."""

    def __init__(self, batch: int, length: int, tags: int, ragged: bool, device: str) -> None:
        torch.manual_seed(0)
        lengths = torch.randint(1, length + 1, (batch,)) if ragged else torch.full((batch,), length)
        lengths[0] = length
        self.lengths, self.mask = lengths, (torch.arange(length) < lengths[:, None]).to(device)
        self.emissions = (torch.randn(batch, length, tags).to(device) * self.mask[..., None]).requires_grad_()
        self.tags = torch.randint(tags, (batch, length)).to(device)
        self.crf = gd.CRF(tags).to(device)
        start, transitions = torch.randn(tags).log_softmax(0), torch.randn(tags, tags).log_softmax(1)
        self.crf.load_state_dict(
            {"start_transitions": start, "transitions": transitions, "end_transitions": torch.zeros(tags)}
        )

    def pad(self, rows: list[Any], fill: float) -> Tensor:
        return gd.Packed.from_sequences([torch.as_tensor(row) for row in rows]).padded(fill)


def gendisc(problem: Problem, task: str) -> Contender:
    crf, emissions, tags, mask = problem.crf, problem.emissions, problem.tags, problem.mask
    if task == "loss":
        return Contender(lambda: _gradient(crf.loss(emissions, tags, mask=mask, reduction="sum"), emissions, crf))
    if task == "marginals":
        return Contender(lambda: crf(emissions, mask=mask).marginals())
    return Contender(lambda: crf.decode(emissions, mask=mask))


def gendisc_stand_in(problem: Problem, task: str) -> Contender | None:
    return _torchcrf(stand_in.CRF, problem, task)


def pytorch_crf(problem: Problem, task: str) -> Contender | None:
    import torchcrf

    return _torchcrf(torchcrf.CRF, problem, task)


def torch_struct(problem: Problem, task: str) -> Contender | None:
    """Its loss is the log partition alone. It multiplies matrices in a tree, in memory cubic in the tags."""
    import torch_struct

    emissions, crf, lengths = problem.emissions, problem.crf, problem.lengths.clamp(min=2)
    if task == "marginals" or (not emissions.is_cuda and emissions.numel() * crf.num_tags**2 > 2**28):
        return None

    def edges() -> Tensor:
        scores = emissions[:, 1:, :, None] + crf.transitions.T
        scores[:, 0] += (emissions[:, 0] + crf.start_transitions)[:, None]
        return scores

    def decode() -> Any:
        with torch.enable_grad():
            return torch_struct.LinearChain(torch_struct.MaxSemiring).marginals(edges(), lengths)

    if task == "viterbi":
        return Contender(decode, lambda parts: torch_struct.LinearChain.from_parts(parts[:1].cpu())[0])
    gold = torch.nn.functional.one_hot(problem.tags[:1], crf.num_tags)
    return Contender(
        lambda: _gradient(torch_struct.LinearChain().sum(edges(), lengths).sum(), emissions, crf),
        lambda marginals: marginals[:1] - gold,
    )


def hmmlearn(problem: Problem, task: str) -> Contender | None:
    """Its C++ core, called directly: no checks, no exponentials and no normalisation are timed."""
    from hmmlearn import _hmmc

    if task == "loss" or problem.emissions.is_cuda:
        return None
    start, moves = (
        score.detach().double().exp().numpy() for score in (problem.crf.start_transitions, problem.crf.transitions)
    )
    logs = [
        row[:length] for row, length in zip(problem.emissions.detach().double().numpy(), problem.lengths, strict=True)
    ]
    if task == "viterbi":
        return Contender(
            lambda: [_hmmc.viterbi(start, moves, row)[1] for row in logs], lambda rows: problem.pad(rows, -100)
        )

    def smooth(frames: Any) -> Any:
        _, forward, scales = _hmmc.forward_scaling(start, moves, frames)
        return forward * _hmmc.backward_scaling(start, moves, frames, scales)

    frames = [np.exp(row) for row in logs]
    return Contender(
        lambda: [smooth(row) for row in frames],
        lambda rows: problem.pad([row / row.sum(1)[:, None] for row in rows], 0),
    )


def dynamax(problem: Problem, task: str, module: str = "inference") -> Contender | None:
    """Jitted and mapped over the batch. It has no mask, so on a ragged batch it also walks the padding."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    if task == "loss":
        return None
    inference, device = _dynamax_module(module), jax.devices("gpu" if problem.emissions.is_cuda else "cpu")[0]
    scores = problem.crf.start_transitions.exp(), problem.crf.transitions.exp(), problem.emissions
    arrays = [jax.device_put(score.numpy(force=True), device) for score in scores]
    solve = (
        inference.hmm_posterior_mode if task == "viterbi" else lambda *row: inference.hmm_smoother(*row).smoothed_probs
    )
    compiled = jax.jit(jax.vmap(solve, (None, None, 0)))
    return Contender(lambda: compiled(*arrays).block_until_ready(), lambda output: torch.tensor(np.asarray(output[:1])))


def dynamax_parallel(problem: Problem, task: str) -> Contender | None:
    emissions = problem.emissions
    fits = emissions.is_cuda or emissions.numel() * emissions.shape[2] < 2**25
    return dynamax(problem, task, "parallel_inference") if task == "marginals" and fits else None


CONTENDERS: dict[str, Callable[[Problem, str], Contender | None]] = {
    "gendisc": gendisc,
    "stand-in": gendisc_stand_in,
    "pytorch-crf": pytorch_crf,
    "torch-struct": torch_struct,
    "hmmlearn": hmmlearn,
    "dynamax": dynamax,
    "dynamax parallel": dynamax_parallel,
}


def _torchcrf(kind: Any, problem: Problem, task: str) -> Contender | None:
    crf = kind(problem.crf.num_tags, batch_first=True).to(problem.emissions.device)
    crf.load_state_dict(problem.crf.state_dict())
    emissions, tags, mask = problem.emissions, problem.tags, problem.mask
    if task == "loss":
        return Contender(lambda: _gradient(-crf(emissions, tags, mask), emissions, crf))
    return (
        Contender(lambda: crf.decode(emissions, mask), lambda rows: problem.pad(rows, -100))
        if task == "viterbi"
        else None
    )


def _gradient(loss: Tensor, emissions: Tensor, crf: torch.nn.Module) -> Tensor:
    return torch.autograd.grad(loss, (emissions, *crf.parameters()), allow_unused=True)[0]


@functools.cache
def _dynamax_module(name: str) -> ModuleType:
    """Import one module without running the packages' ``__init__`` files, which need TensorFlow Probability."""
    for package in ("dynamax", "dynamax.hidden_markov_model"):
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            if spec is None:
                raise ModuleNotFoundError(name=package)
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"dynamax.hidden_markov_model.{name}")
