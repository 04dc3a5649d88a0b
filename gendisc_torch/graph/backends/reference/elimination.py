"""Variable elimination in log space (Dechter, 1999), in plain torch.

Within a step the batch is the last axis, which keeps torch's loops long when the states are few.
"""

from collections.abc import Iterator, Sequence
from math import inf

import torch
from torch import Tensor

from gendisc_torch.chain.logspace import finite
from gendisc_torch.checks import IGNORE
from gendisc_torch.graph.ordering import Plan, Step


def _tables(scores: Tensor, plan: Plan) -> list[Tensor]:
    shapes = plan.shapes
    parts = scores.T.contiguous().split([torch.Size(shape).numel() for shape in shapes])
    return [table for part, shape in zip(parts, shapes, strict=True) for table in part.view(*shape, len(scores))]


def _joints(tables: list[Tensor], steps: Sequence[Step]) -> Iterator[tuple[Step, Tensor]]:
    """Yield the sum of each step's terms. The caller appends what is left of it to ``tables``."""
    for step in steps:
        joint = None
        for table, axes in step.terms:
            term, shape = tables[table], [1] * len(step.variables)
            for axis in axes:
                shape[axis] = term.shape[0]
            if (order := sorted(range(len(axes)), key=axes.__getitem__)) != list(range(len(axes))):
                term = term.permute(*order, -1)
            term = term.reshape(*shape, term.shape[-1])
            joint = term if joint is None else joint + term
        assert joint is not None
        yield step, joint


def sum_out(scores: Tensor, plan: Plan, marginals: bool) -> tuple[Tensor, Tensor]:
    tables, conditionals, value = _tables(scores, plan), [], scores[:, :0].sum(1)
    given, steps = len(tables), plan.steps or ()
    for step, joint in _joints(tables, steps):
        peak = joint.detach().amax(0)
        mass = (joint - finite(peak)).exp()
        total = mass.sum(0).clamp(min=0.5)  # it is at least 1, unless the peak is -inf
        tables.append(total.log() + peak)
        conditionals += [(mass, total)] if marginals else []
        value = value + tables[-1] if len(step.variables) == 1 else value
    if not (marginals and steps):
        return value, scores.new_zeros(len(scores), 0)

    found, possible = dict[int, Tensor](), (value != -inf).to(scores.dtype)
    for number in reversed(range(len(steps))):
        mass, total = conditionals.pop()
        joint = mass * (found.pop(given + number, possible) / total)
        covered = list(range(len(steps[number].variables)))
        wider = joint
        for table, axes in reversed(steps[number].terms):  # a small term's marginal comes from a larger term's
            if not set(axes) <= set(covered):
                wider, covered = joint, list(range(joint.dim() - 1))
            others = [place for place, axis in enumerate(covered) if axis not in axes]
            wider, covered = wider.sum(others) if others else wider, sorted(axes)
            found[table] = wider.permute(*map(covered.index, axes), -1)
    return value, torch.cat([found[table].flatten(0, -2) for table in range(given)]).T.contiguous()


def curvature(scores: Tensor, plan: Plan, direction: Tensor) -> Tensor:
    found: Tensor = torch.func.vjp(lambda own: sum_out(own, plan, marginals=True)[1], scores)[1](direction)[0]
    return found.contiguous()


def trace(scores: Tensor, plan: Plan, noise: Tensor | None) -> Tensor:
    tables, joints, (variables, states) = _tables(scores, plan), [], plan.shapes[0]
    possible, steps = scores.new_ones(len(scores), dtype=torch.bool), plan.steps or ()
    for step, joint in _joints(tables, steps):
        tables.append(joint.amax(0) if noise is None else joint.logsumexp(0))
        joints.append(joint.flatten(1))
        possible = possible & (tables[-1] != -inf) if len(step.variables) == 1 else possible

    rows = torch.arange(len(scores), device=scores.device).expand(1 if noise is None else len(noise), -1)
    labels = rows.new_empty(variables, *rows.shape)
    for step in reversed(steps):
        place, stride = rows, len(scores)
        for variable in reversed(step.variables[1:]):
            place, stride = place.add(labels[variable], alpha=stride), stride * states
        choices = joints.pop()[:, place]
        labels[step.variables[0]] = (
            choices if noise is None else choices + noise[:, :, step.variables[0]].permute(2, 0, 1)
        ).argmax(0)
    return labels.where(possible, IGNORE).permute(1, 2, 0).contiguous()
