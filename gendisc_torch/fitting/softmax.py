"""Logistic regression's summed loss and its gradients, without autograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gendisc_torch import matrices
from gendisc_torch.fitting.design import Design


def shortcut(design: Design, labels: Tensor, num_classes: int) -> Callable[[Tensor, Tensor], Sequence[Any]]:
    """Return the quickest function from the weight and the bias to the loss and their gradients."""
    if in_one_pass := matrices.softmax_loss(design.x, num_classes):
        return functools.partial(in_one_pass, design.x.contiguous(), design.mean, labels.contiguous(), design.weights)
    weights, gold = design.weights.to(design.x.dtype)[:, None], labels.clamp(min=0)[:, None]
    against = (1 - 2 * gold).to(weights.dtype)

    def evaluate(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores = (design.rows @ weight).add_(bias)
        if num_classes == 2:
            margins = scores.mul_(against)
            losses, errors = -torch.nn.functional.logsigmoid(-margins), margins.sigmoid().mul_(against)
        else:
            logs = scores.log_softmax(1)
            losses = -logs.gather(1, gold)
            errors = logs.exp_().scatter_(1, gold, (-losses).expm1())
        errors.mul_(weights)
        return losses[:, 0].double() @ design.weights, design.columns @ errors, errors.sum(0)

    return evaluate
