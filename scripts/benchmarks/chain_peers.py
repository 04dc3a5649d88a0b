"""Each library's fastest way to do a task of the CRF layer."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from chain_problems import CHECKED, PATHS, Problem, needs_grad
from racing import Contender
from torch import Tensor


def pytorch_crf(task: str, problem: Problem, module: str = "torchcrf") -> Contender | None:
    """It loops over time in Python, and decodes by reading one tag at a time, so it is left out of long rows."""
    (_, length, count), ours = problem.emissions.shape, module != "torchcrf"
    slow = length > 2048 or (task == "Viterbi" and problem.tags.numel() > 2**16)
    if task not in ("loss", "Viterbi") or problem.moves is not None or (slow and not ours):
        return None
    part = problem if ours else problem.first(2 ** (32 if problem.mask.is_cuda else 28) // (length * count**2))
    crf = _load(importlib.import_module(module).CRF, problem)
    emissions, tags, mask = (
        own.detach().transpose(0, 1).contiguous() for own in (part.emissions, part.tags, part.mask)
    )
    if task == "Viterbi":
        return Contender(lambda: crf.decode(emissions, mask), part.steps)
    emissions.requires_grad_()
    return Contender(
        lambda: part.gradient(-crf(emissions, tags, mask), emissions, crf),
        lambda found: part.steps(found.transpose(0, 1)),
        part.share,
        grad=True,
    )


def pytorch_crf_graphed(task: str, problem: Problem) -> Contender | None:
    """Its log partition alone, which unlike its loss can be replayed as a CUDA graph."""
    import torchcrf

    if task != "loss" or not problem.mask.is_cuda:
        return None
    crf, graph, side = _load(torchcrf.CRF, problem), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    emissions, mask = (own.detach().transpose(0, 1).contiguous() for own in (problem.emissions, problem.mask))

    class Mask(list[Tensor]):
        """Its first row is on the host, so that the assertion about that row does not wait for the device."""

        def __init__(self, length: int) -> None:
            super().__init__([torch.ones(1), *mask[1:length]])
            self.shape, self.dim = mask[:length].shape, mask.dim

    def step(length: int) -> Tensor:
        own = emissions[:length].detach().requires_grad_()
        with torch.enable_grad():
            return problem.gradient(crf._compute_normalizer(own, Mask(length)).sum(), own, crf)

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(3)
    with torch.cuda.graph(graph):
        marginals = step(len(mask))
    return Contender(graph.replay, lambda _: _less_gold(marginals.transpose(0, 1), problem))


def torch_struct(task: str, problem: Problem) -> Contender | None:
    """Its loss is the log partition alone. It multiplies matrices in a tree, in memory cubic in the tags."""
    import torch_struct as library

    _, length, count = problem.emissions.shape
    cost = length * count**3 * (8 if task in ("top-k", "entropy", "KL") or task.startswith("gradient") else 1)
    room = 2**31 if problem.mask.is_cuda else 2**24
    if cost > max(room, 2**27) or length > 2048 or task in ("marginals", "counts", "filtering", "sampling"):
        return None
    part = problem.first(room // cost)
    emissions, crf, lengths = part.emissions, part.crf, part.lengths.clamp(min=2).to(part.mask.device)

    def chain(crf: Any = crf) -> Any:
        scores = emissions[:, 1:, :, None] + crf.transitions.T
        scores = scores if part.moves is None else scores + part.moves[:, 1:].mT
        scores[:, 0] += (emissions[:, 0] + crf.start_transitions)[:, None]
        return library.LinearChainCRF(scores, None if whole else lengths)

    def gradient(value: Tensor) -> Tensor:
        return part.gradient(value.sum(), emissions, crf)

    def weighted_marginals() -> Tensor:
        pairs: Tensor = chain().marginals
        return torch.cat([pairs[:, :1].sum(2), pairs.sum(3)], 1) * emissions.detach()

    def first_row(found: Tensor) -> Tensor:
        return found[0]

    whole = bool(part.mask.all())
    calls: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
        "loss": (lambda: gradient(chain().partition), lambda found: _less_gold(found[:1], part)),
        "Viterbi": (lambda: chain().argmax, lambda found: library.LinearChain.from_parts(found[:1].cpu())[0][0]),
        "log partition": (lambda: chain().partition, lambda found: found[:1]),
        "pair marginals": (lambda: chain().marginals, lambda found: found[0].mT),
        "top-k": (lambda: chain().topk(PATHS), lambda found: (found * chain().log_potentials).sum((2, 3, 4)).T[:1]),
        "entropy": (lambda: chain().entropy, lambda found: found[:1]),
        "KL": (lambda: chain().kl(chain(part.other)), lambda found: found[:1]),
        "gradient of marginals": (lambda: gradient(weighted_marginals()), first_row),
        "gradient of entropy": (lambda: gradient(chain().entropy), first_row),
        "gradient of KL": (lambda: gradient(chain().kl(chain(part.other))), first_row),
    }
    return Contender(*calls[task], part.share, grad=needs_grad(task) or task in ("Viterbi", "pair marginals", "top-k"))


def hmmlearn(task: str, problem: Problem) -> Contender | None:
    """Its C++ core, called directly: no checks, exponentials or normalisation are timed.

    It meets a GPU only on long rows, where it can beat the GPU's serial loops.
    """
    from hmmlearn import _hmmc

    _, length, count = problem.emissions.shape
    takes = task in ("marginals", "counts", "Viterbi", "log partition") and problem.moves is None
    if not takes or (problem.mask.is_cuda and length < 10_000):
        return None
    part = problem.first(2**25 // (length * count**2))
    start, moves = (score.double().exp().numpy(force=True) for score in (problem.start, problem.transitions))
    logs = [row[:end] for row, end in zip(part.emissions.double().numpy(force=True), part.lengths, strict=True)]
    if task == "Viterbi":
        return Contender(lambda: [_hmmc.viterbi(start, moves, row)[1] for row in logs], part.steps, part.share)
    frames = [np.exp(row) for row in logs]
    if task == "log partition":
        return Contender(lambda: [_hmmc.forward_scaling(start, moves, row)[0] for row in frames], share=part.share)

    def smooth(row: Any) -> Any:
        _, forward, scales = _hmmc.forward_scaling(start, moves, row)
        backward = _hmmc.backward_scaling(start, moves, row, scales)
        if task == "counts":
            _hmmc.compute_scaling_xi_sum(forward, moves, backward, row)
        return forward * backward

    return Contender(
        lambda: [smooth(row) for row in frames],
        lambda rows: part.steps([row / row.sum(1)[:, None] for row in rows[:CHECKED]]),
        part.share,
    )


def dynamax(task: str, problem: Problem, module: str = "inference") -> Contender | None:
    """Jitted and mapped over the batch. Its expected counts stand for the loss's gradient.

    It has no mask, so on a ragged batch it also walks the padding.
    """
    import jax

    (_, length, count), cuda = problem.emissions.shape, problem.mask.is_cuda
    if module == "inference" and cuda and length > 20_000:
        return None
    inference, keys = _dynamax_module(module), jax.random.split(jax.random.key(0), PATHS)
    part = problem if cuda else problem.first(2**26 // (length * count ** (2 if task == "Viterbi" else 1)))

    def counts(*row: Any) -> Any:
        posterior = inference.hmm_smoother(*row)
        return posterior.smoothed_probs, posterior.trans_probs

    def host(values: Any) -> Tensor:
        return torch.tensor(np.asarray(values))

    def steps(values: Any) -> Tensor:
        return part.steps(host(values if values.size < 2**25 else values[:CHECKED]))

    calls: dict[str, tuple[Callable[..., Any], Callable[[Any], Any]]] = {
        "loss": (counts, lambda found: steps(found[0]) - part.steps(_gold(part)).cpu()),
        "counts": (counts, lambda found: steps(found[0])),
        "marginals": (lambda *row: inference.hmm_smoother(*row).smoothed_probs, steps),
        "Viterbi": (lambda *row: inference.hmm_posterior_mode(*row), lambda found: host(found)[0]),
        "log partition": (lambda *row: inference.hmm_filter(*row).marginal_loglik, host),
        "filtering": (lambda *row: inference.hmm_filter(*row).filtered_probs, steps),
        "sampling": (
            lambda *row: jax.vmap(lambda key: inference.hmm_posterior_sample(key, *row)[1])(keys),
            lambda found: part.drawn(host(found).transpose(0, 1).to(part.mask.device)),
        ),
    }
    if task not in calls:
        return None
    moves = part.transitions if part.moves is None else part.transitions + part.moves[:, 1:]
    scores, device = (part.start.exp(), moves.exp(), part.emissions), jax.devices("gpu" if cuda else "cpu")[0]
    solve = jax.jit(jax.vmap(calls[task][0], (None, None if part.moves is None else 0, 0)))
    jax.config.update("jax_enable_x64", problem.variant == "float64")
    arrays = [jax.device_put(score.numpy(force=True), device) for score in scores]

    def needed() -> int:
        memory = solve.lower(*arrays).compile().memory_analysis()
        return int(memory.temp_size_in_bytes + memory.output_size_in_bytes)

    return Contender(lambda: jax.block_until_ready(solve(*arrays)), calls[task][1], part.share, needed if cuda else int)


def dynamax_parallel(task: str, problem: Problem) -> Contender | None:
    """Its scan over matrices, which on the CPU only does more work."""
    emissions = problem.emissions
    fits = emissions.is_cuda and emissions.numel() * emissions.shape[2] <= 2**28 and emissions.shape[1] <= 2**20
    takes = task in ("loss", "counts", "marginals", "log partition", "filtering") and not problem.variant
    return dynamax(task, problem, "parallel_inference") if fits and takes else None


PEERS: dict[str, Callable[[str, Problem], Contender | None]] = {
    "pytorch-crf": pytorch_crf,
    "torch-struct": torch_struct,
    "hmmlearn": hmmlearn,
    "dynamax": dynamax,
    "dynamax parallel": dynamax_parallel,
}


def _load(kind: Any, problem: Problem) -> Any:
    crf = kind(problem.crf.num_tags).to(problem.emissions.device, problem.emissions.dtype)
    crf.load_state_dict(problem.crf.state_dict())
    return crf


def _gold(problem: Problem) -> Tensor:
    return torch.nn.functional.one_hot(problem.tags[:CHECKED], problem.crf.num_tags)


def _less_gold(marginals: Tensor, problem: Problem) -> Tensor:
    """Return the loss's gradient, from that of the log partition."""
    return problem.steps(marginals[:CHECKED] - _gold(problem)[: len(marginals)])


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
