"""The base of every module: how it gets its first values, also after being built on the meta device."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

_HF_FLAG = "_is_hf_initialized"


class Layer(nn.Module):
    """A module that can give its own parameters and buffers their first values at any time."""

    _constants: Mapping[str, Tensor] = {}
    _unset = False  # whether it was built on the meta device, and has been neither initialised nor loaded since

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._unset = torch.empty(0).is_meta

    def register_constant(self, name: str, value: Tensor | None) -> None:
        """Register a buffer that follows from the constructor's arguments. Make ``value`` on the CPU."""
        self.register_buffer(name, None if value is None else value.to(torch.empty(0).device, copy=True))
        if value is not None and not value.is_meta:
            self._remember(name, value)

    def reset_parameters(self) -> None:
        """Put this module's own parameters and buffers as the constructor left them."""
        self._initialize_all(dict(self._own_tensors()))

    def _beside(self, tensor: Tensor) -> Self:
        """Move to the device of ``tensor``, unless built on the meta device."""
        return self if self._unset else self.to(tensor.device)

    def _remember(self, name: str, value: Tensor) -> None:
        self._constants = {**self._constants, name: value.detach().to("cpu", copy=True)}

    def _initialize(self, name: str, tensor: Tensor) -> None:
        """Give one parameter or buffer its first value, in place."""
        if name in self._constants:
            tensor.copy_(self._constants[name])

    def _initialize_all(self, tensors: Mapping[str, Tensor]) -> None:
        with torch.no_grad():
            for name, tensor in tensors.items():
                self._initialize(name, tensor)
        self._unset = any(tensor.is_meta for tensor in tensors.values())

    def _own_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return chain(self.named_parameters(recurse=False), self.named_buffers(recurse=False))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Under ``assign=True``, also take the buffers that no ``state_dict`` holds off the meta device."""
        super()._load_from_state_dict(state, prefix, *rest)
        loaded = [own for name, own in state.items() if name.startswith(prefix) and not name.endswith("_extra_state")]
        if loaded and rest[0].get("assign_to_params_buffers"):
            for name, tensor in list(self.named_buffers(recurse=False)):
                if tensor.is_meta and name in self._non_persistent_buffers_set:
                    setattr(self, name, torch.empty_like(tensor, device=loaded[0].device))
                    self._initialize(name, getattr(self, name))
        self._unset &= not loaded

    # Hugging Face's from_pretrained builds a model on the meta device, flags each tensor that it loads, and gives the
    # others raw memory. It then reads this flag of each module, and initialises those of the kinds that it knows.
    # Acting on that read comes before a model's own _init_weights, which so has the last word.

    @property
    def _is_hf_initialized(self) -> bool:
        if self._unset:
            self._initialize_all({name: own for name, own in self._own_tensors() if not getattr(own, _HF_FLAG, False)})
        return self._in_hf_model()

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, flag: bool) -> None:
        self.__dict__[_HF_FLAG] = flag

    def _in_hf_model(self) -> bool:
        return bool(self.__dict__.get(_HF_FLAG, False))

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name != _HF_FLAG]  # so that no inspector reads it
