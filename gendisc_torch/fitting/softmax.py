"""Logistic regression's summed loss and its gradient, without autograd. One score stands for two classes."""

from typing import cast

import torch
from torch import Tensor

from gendisc_torch import kernels
from gendisc_torch.fitting.design import Design, Shortcut


def shortcut(design: Design, labels: Tensor, num_classes: int) -> Shortcut | None:
    """Return the quickest way to the weighted loss of ``design.rows``, or None if that is autograd."""
    name, labels, find_errors = kernels.choose(None, labels.device), labels.contiguous(), softmax_errors
    if num_classes == 1:
        return None
    if name != "reference":
        backend = kernels.load(f"{__package__}.backends", name)
        if name == "numba" and (in_one_pass := backend.in_one_pass(design, labels, num_classes)):
            return cast(Shortcut, in_one_pass)
        if name == "triton" and num_classes <= backend.MOST_CLASSES:
            find_errors = backend.softmax_errors

    def evaluate(table: Tensor) -> tuple[Tensor, Tensor]:
        gradient, scores = torch.empty_like(table), (design.rows @ table[:-1]).contiguous()
        value, errors, gradient[-1] = find_errors(scores, table[-1], labels, design.weights)
        gradient[:-1] = design.columns @ errors
        return value, gradient

    return evaluate


def softmax_errors(scores: Tensor, bias: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weighted loss of ``scores + bias``, and its gradients in those two. ``scores`` may be overwritten."""
    count, gold = len(bias), labels.clamp(min=0)[:, None]
    logs = (torch.nn.functional.pad(scores + bias, (1, 0)) if count == 1 else scores.add_(bias)).log_softmax(1)
    own = logs.gather(1, gold)
    errors = logs.exp_().scatter_(1, gold, own.expm1())[:, -count:].mul_(weights.to(logs.dtype)[:, None])
    return -own[:, 0].double() @ weights, errors, errors.sum(0)
