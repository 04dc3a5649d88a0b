"""Making a kernel launch a torch operator, and the private probes of torch that this needs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

Gradients = Sequence[Tensor | None]
Backward = Callable[[Sequence[Any], Sequence[Tensor], Gradients, Sequence[bool]], Gradients]
"""From the inputs, the outputs, their gradients and which inputs need one, to the leading inputs' gradients."""


def needs_plain_torch() -> bool:
    """Return whether forward-mode AD or a ``torch.func`` transform is active. Kernels would drop its tangents."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def needs_grad(*tensors: Any) -> bool:
    """Return whether autograd records an operation on any of ``tensors``."""
    return torch.is_grad_enabled() and any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors)


def is_traced(tensor: Tensor) -> bool:
    """Return whether a compiler, an exporter or a dispatch mode must see what is done to ``tensor``."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, nn.Parameter)
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
    )


def for_every_input(leading: Gradients, count: int) -> tuple[Tensor | None, ...]:
    """Return the leading inputs' gradients, and None for the rest of the ``count``."""
    return *leading, *[None] * (count - len(leading))


class Operator:
    """Registers ``gendisc::name`` for compilers and exporters, and calls it without the dispatcher in eager mode.

    At tagging sizes the dispatcher's round trips through Python would cost as much as the kernels.

    Args:
        schema: The operator's name and signature. Its first argument is a tensor.
        run: Computes the tuple of outputs.
        fake: Allocates outputs of the right shapes.
        backward: The derivative. Without one, the inputs must not require a gradient.
        keep_outputs: Whether ``backward`` reads the outputs.
    """

    def __init__(
        self,
        schema: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        backward: Backward | None = None,
        keep_outputs: bool = False,
    ) -> None:
        def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
            ctx.set_materialize_grads(False)
            ctx.constants = [None if isinstance(given, Tensor) else given for given in inputs]
            tensors = [given if isinstance(given, Tensor) else None for given in inputs]
            ctx.save_for_backward(*tensors, *(output if keep_outputs else ()))

        def differentiate(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
            saved, count = ctx.saved_tensors, len(ctx.constants)
            if backward is None or all(gradient is None for gradient in gradients):
                return (None,) * count
            inputs = [
                constant if tensor is None else tensor for tensor, constant in zip(saved, ctx.constants, strict=False)
            ]
            return for_every_input(backward(inputs, saved[count:], gradients, ctx.needs_input_grad), count)

        def forward(ctx: Any, *inputs: Any) -> Any:
            outputs = run(*inputs)
            save(ctx, inputs, outputs)
            return outputs

        name, signature = schema.split("(", 1)
        torch.library.define(f"gendisc::{name}", f"({signature}")
        torch.library.impl(f"gendisc::{name}", ("cpu", "cuda"), run)
        torch.library.register_fake(f"gendisc::{name}", fake)
        self.run = run
        self.registered = getattr(torch.ops.gendisc, name).default
        self.differentiable = backward is not None
        if self.differentiable:
            torch.library.register_autograd(f"gendisc::{name}", differentiate, setup_context=save)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
        self.function: Any = type(name.title(), (torch.autograd.Function,), methods)

    def __call__(self, *inputs: Any) -> Any:
        if is_traced(inputs[0]):
            return self.registered(*inputs)
        return self.function.apply(*inputs) if self.differentiable and needs_grad(*inputs) else self.run(*inputs)


def differentiate_plainly(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Any], gradients: Gradients, needs: Sequence[bool]
) -> Gradients:
    """Return the gradients of ``function(*inputs)``, which is plain torch, by running it again under autograd."""
    higher_order = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views give each argument its own gradient, even if one tensor is passed twice or feeds another.
        inputs = [
            (given.view_as(given) if given.requires_grad else given.detach().requires_grad_()) if need else given
            for given, need in zip(inputs, needs, strict=True)
        ]
        used = [
            pair
            for pair in zip(function(*inputs), gradients, strict=True)
            if pair[0].requires_grad and pair[1] is not None
        ]
        if not used:
            return []
        outputs, cotangents = zip(*used, strict=True)
        wanted = [given for given, need in zip(inputs, needs, strict=True) if need]
        found = iter(torch.autograd.grad(outputs, wanted, cotangents, create_graph=higher_order, allow_unused=True))
    return [next(found) if need else None for need in needs]
