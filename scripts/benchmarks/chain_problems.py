"""A random problem for the CRF layer, and gendisc's call for each task."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from racing import Contender
from torch import Tensor

import gendisc_torch as gd

PATHS = 4  # that are sampled, or listed from the best
CHECKED = 8  # rows whose answers are compared


class Problem:
    """Random scores. The transitions are normalised and the end scores zero, so that HMM libraries can take them.

    Peers read ``emissions``, ``tags`` and ``mask``, in which holes are closed and padding is zero. Under constraints
    they get ``transitions`` and ``start`` with -10,000 for what is banned.

    Args:
        size: "batch,time,tags", followed by " ragged" for lengths that are uniform up to that.
        variant: "", "holes", "constraints", "per-step", "float64", "bfloat16", "packed" or "partial labels".
    """

    def __init__(self, size: str, variant: str, device: str) -> None:
        torch.manual_seed(0)
        rows, length, count = map(int, size.split()[0].split(","))
        self.variant, self.share, dtype = variant, 1.0, torch.float64 if variant == "float64" else torch.float32
        draw = functools.partial(torch.randn, dtype=dtype, device=device)
        steps = torch.arange(length, device=device)
        kept = steps < torch.randint(1 if "ragged" in size else length, length + 1, (rows, 1), device=device)
        if variant == "holes":
            kept = (torch.rand(rows, length, device=device) < 0.8) | (steps == 0)
        kept[0] = True
        self.lengths, self.kept = kept.sum(1).cpu(), kept
        self.mask = steps < kept.sum(1, keepdim=True)
        self.emissions = draw(rows, length, count).mul_(self.mask[..., None])
        self.emissions = self.emissions.bfloat16().float() if variant == "bfloat16" else self.emissions
        self.tags = torch.randint(count, (rows, length), device=device)

        constraints, start, transitions = None, draw(count), draw(count, count)
        if variant == "constraints":
            constraints = gd.TagConstraints.from_labels(["O", *(f"{a}-{n}" for n in range(count // 2) for a in "BI")])
            transitions, start, _ = constraints.apply(transitions, start, start)
        self.start, self.transitions = (table.log_softmax(-1).clamp(min=-1e4) for table in (start, transitions))
        self.crf, self.other = (gd.CRF(count, constraints=constraints).to(device, dtype) for _ in range(2))
        self.crf.load_state_dict(
            {"start_transitions": self.start, "transitions": self.transitions, "end_transitions": 0 * self.start}
        )
        self.other.end_transitions.detach().zero_()
        self.moves = None
        if variant == "per-step":
            self.moves = draw(rows, length, count, count).log_softmax(-1).sub_(self.transitions).requires_grad_()
        if constraints is not None:
            self.tags = constraints.repair(self.tags)
        self.emissions.requires_grad_()

    def first(self, rows: int) -> Self:
        """Return the problem of the first rows, or of one."""
        part = copy.copy(self)
        for name in ("lengths", "mask", "emissions", "tags", "moves"):
            if (whole := getattr(self, name)) is not None:
                setattr(part, name, whole.detach()[: max(rows, 1)].requires_grad_(whole.requires_grad))
        part.share = len(part.tags) / len(self.tags)
        return part

    def steps(self, values: Any) -> Tensor:
        """Return the kept steps of a peer's first rows, end to end."""
        rows = [torch.as_tensor(row)[:length] for row, length in zip(values[:CHECKED], self.lengths, strict=False)]
        return torch.cat(rows)

    def along(self, path: Any) -> Tensor:
        """Return the float64 score of each step of the first rows' paths, which lie end to end."""
        tags = torch.as_tensor(path).to(self.mask.device).long()
        rows, times = self.mask.nonzero()[: len(tags)].unbind(1)
        moves = self.transitions[tags.roll(1), tags].double()
        if self.moves is not None:
            moves += self.moves.detach()[rows, times, tags.roll(1), tags]
        return moves.where(times > 0, self.start[tags]) + self.emissions.detach()[rows, times, tags]

    def drawn(self, paths: Tensor) -> Tensor:
        """Return the emission scores along ``(draws, batch, time)`` paths."""
        return self.emissions.detach().gather(2, paths.permute(1, 2, 0).clamp(min=0).long())[self.mask].flatten()

    def gradient(self, value: Tensor, emissions: Tensor, crf: torch.nn.Module) -> Tensor:
        """Take every gradient, and return that of the emissions."""
        inputs = [emissions, *crf.parameters(), *([] if self.moves is None else [self.moves])]
        return torch.autograd.grad(value, inputs, allow_unused=True)[0]


def gendisc(task: str, problem: Problem) -> Contender:
    emissions, tags, kept, crf = problem.emissions.detach(), problem.tags, problem.kept, problem.crf
    if problem.variant == "holes":
        emissions = torch.zeros_like(emissions).masked_scatter_(kept[..., None], emissions[problem.mask])
        tags = torch.zeros_like(tags).masked_scatter_(kept, tags[problem.mask])
    if problem.variant == "partial labels" and task == "loss":
        tags = torch.nn.functional.one_hot(tags, crf.num_tags).bool() | (torch.rand_like(emissions[..., :1]) < 0.3)
    emissions = emissions.bfloat16() if problem.variant == "bfloat16" else emissions
    x: Any = emissions.requires_grad_()
    options = {"mask": kept, "moves": problem.moves}
    if problem.variant == "packed":
        emissions, tags, options = emissions.detach()[kept].requires_grad_(), tags[kept], {}
        x = gd.Packed(emissions, problem.lengths)

    def steps(values: Any) -> Tensor:
        if problem.variant == "packed":
            return torch.as_tensor(values.values if isinstance(values, gd.Packed) else values)
        return torch.as_tensor(values[:CHECKED][kept[:CHECKED]])

    def gradient(value: Tensor) -> Tensor:
        return problem.gradient(value.sum(), emissions, crf)

    def other() -> Any:
        return problem.other(x, **options)

    calls: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
        "loss": (lambda chain: problem.gradient(chain.loss(tags, reduction="sum"), emissions, crf), steps),
        "marginals": (lambda chain: chain.marginals(), steps),
        "Viterbi": (lambda chain: chain.decode(), steps),
        "counts": (lambda chain: chain.expected_counts(), lambda found: steps(found[1])),
        "log partition": (lambda chain: chain.log_partition(), lambda found: found),
        "filtering": (lambda chain: chain.filtered(), steps),
        "pair marginals": (lambda chain: chain.pair_marginals(), lambda found: found[0]),
        "top-k": (lambda chain: chain.topk(PATHS), lambda found: found[1].T),
        "sampling": (lambda chain: chain.sample(PATHS), problem.drawn),
        "entropy": (lambda chain: chain.entropy(), lambda found: found),
        "KL": (lambda chain: chain.kl(other()), lambda found: found),
        "gradient of marginals": (lambda chain: gradient(chain.marginals() * problem.emissions.detach()), steps),
        "gradient of entropy": (lambda chain: gradient(chain.entropy()), steps),
        "gradient of KL": (lambda chain: gradient(chain.kl(other())), steps),
    }
    call, answer = calls["loss" if task == "full labels" else task]
    return Contender(lambda: call(crf(x, **options)), answer, grad=needs_grad(task))


def needs_grad(task: str) -> bool:
    return task in ("loss", "full labels") or task.startswith("gradient")
