"""What a loader's batch holds, and which of its examples are real."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from gendisc_torch.chain import Packed
from gendisc_torch.chain.inputs import step_mask
from gendisc_torch.chain.packed import values_of

_KEYS = ("y", "tags", "mask", "lengths", "sample_weight", "structure")


class Batch(NamedTuple):
    x: Tensor | Packed
    labels: Tensor | Packed | None = None
    mask: Tensor | None = None
    sample_weight: Tensor | None = None
    structure: Sequence[Tensor] | None = None

    @classmethod
    def of(cls, given: Any) -> "Batch":
        """Read ``x``, ``(x,)``, ``(x, labels)``, ``(x, tags, mask)``, or a dict of the arguments of ``fit``."""
        if isinstance(given, Mapping):
            if "x" not in given or set(given) - {"x", *_KEYS}:
                raise ValueError(f"expected x, and any of {', '.join(_KEYS)}, got {list(given)}")
            mask = (
                given.get("mask")
                if "lengths" not in given
                else step_mask(given["x"], given.get("mask"), given["lengths"])
            )
            return cls(
                given["x"], given.get("y", given.get("tags")), mask, given.get("sample_weight"), given.get("structure")
            )
        return cls(*given) if isinstance(given, Sequence) else cls(given)

    @property
    def size(self) -> int:
        return len(self.x) if isinstance(self.x, Packed) else self.x.shape[0]

    @property
    def options(self) -> dict[str, Any]:
        return {name: own for name in ("mask", "structure") if (own := getattr(self, name)) is not None}

    def without_repeats(self, loader: Any, index: int) -> "Batch":
        """Give weight 0 to the example that a distributed sampler repeats so that all ranks get as many."""
        batcher = getattr(loader, "batch_sampler", None)
        sampler: Any = getattr(batcher, "sampler", getattr(loader, "sampler", None))
        if not isinstance(sampler, DistributedSampler) or sampler.total_size <= (total := len(sampler.dataset)):  # type: ignore[arg-type]
            return self
        if batcher is not None and type(batcher) is not BatchSampler:
            raise ValueError(
                f"the distributed sampler repeats examples, which {type(batcher).__name__} hides: shard the data "
                "yourself and pass use_distributed_sampler=False, or make their number a multiple of the processes'"
            )
        own = len(range(sampler.rank, total, sampler.num_replicas))  # the repeats come after these
        places = torch.arange(self.size, device=values_of(self.x).device)
        real = torch.full_like(places, index) < own if batcher is None else index * batcher.batch_size + places < own
        return self._replace(sample_weight=real.double() * (1 if self.sample_weight is None else self.sample_weight))


def shuffled_batches(loader: Any, generator: torch.Generator) -> Iterator[tuple[int, Any]]:
    """Yield a loader's batches with their numbers, as one process would cut them but in random order.

    A stream yields none, since it cannot be read twice.
    """
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return
    dataset: Any = loader.dataset
    size = getattr(loader.batch_sampler, "batch_size", 1)
    for number in torch.randperm(-(-len(dataset) // size), generator=generator).tolist():
        examples = [dataset[index] for index in range(number * size, min((number + 1) * size, len(dataset)))]
        yield number, loader.collate_fn(examples[0] if loader.batch_sampler is None else examples)
