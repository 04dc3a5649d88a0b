"""Common structures. Each is a list of ``(factors, arity)`` scopes, one for each group that shares its scores."""

import torch
from torch import Tensor

from gendisc_torch.checks import as_integers, refuse, require_shape, require_tensor

Device = torch.device | str


def grid(height: int, width: int, *, diagonals: bool = False, device: Device = "cpu") -> list[Tensor]:
    """Join each pixel to the one on its right, and to the one below. Pixel (r, c) is variable ``r * width + c``.

    With ``diagonals`` there are two more groups: below right, and below left.

    >>> grid(2, 2)
    [tensor([[0, 1],
            [2, 3]]), tensor([[0, 2],
            [1, 3]])]
    """
    pixels = _lattice(height=height, width=width, device=device)
    ends = [(pixels[:, :-1], pixels[:, 1:]), (pixels[:-1], pixels[1:])]
    if diagonals:
        ends += [(pixels[:-1, :-1], pixels[1:, 1:]), (pixels[:-1, 1:], pixels[1:, :-1])]
    return [_pairs(*own) for own in ends]


def edge_list(edge_index: Tensor, *, directed: bool = False) -> list[Tensor]:
    """Give one factor to each edge of PyTorch Geometric's ``(2, edges)`` list, leaving out self-loops and repeats.

    That library lists an undirected edge in both directions, and here it counts once, from its lower node. So its
    scores should be symmetric. The factors are sorted. Counting them waits for a GPU, so call this in the loader.

    >>> edge_list(torch.tensor([[0, 1, 1, 2, 2], [1, 0, 2, 1, 2]]))
    [tensor([[0, 1],
            [1, 2]])]
    """
    require_tensor(edge_index, "edge_index")
    if edge_index.dim() != 2 or edge_index.shape[0] != 2:
        raise ValueError(f"expected edge_index of shape (2, edges), got {tuple(edge_index.shape)}")
    edges = as_integers(edge_index, "edge_index")
    refuse((edges < 0) | (edges >= 2**31), edges, "edge_index", "nodes are numbered from 0 to below 2**31")
    first, second = edges if directed else edges.aminmax(dim=0)
    keys = (first * 2**31 + second)[first != second].unique()
    return [_pairs(keys // 2**31, keys % 2**31)]


def skip_chain(tokens: Tensor, *, linked: Tensor | None = None) -> list[Tensor]:
    """Join each step to the next, and in a second group to the next equal token (Sutton and McCallum, 2004).

    Args:
        tokens: ``(time,)`` integers.
        linked: ``(time,)`` booleans, the steps that may have skips, such as capitalised words. By default all may.

    >>> skip_chain(torch.tensor([7, 3, 7, 5, 7]))[1]
    tensor([[0, 2],
            [2, 4]])
    """
    require_tensor(tokens, "tokens")
    if tokens.dim() != 1:
        raise ValueError(f"expected the tokens of one sequence, of shape (time,), got {tuple(tokens.shape)}")
    steps = candidates = torch.arange(len(tokens), device=tokens.device)
    if linked is not None:
        require_shape(linked, "linked", tokens.shape)
        candidates = steps[linked.bool()]
    ordered, order = as_integers(tokens, "tokens")[candidates].sort(stable=True)
    skips = _pairs(candidates[order[:-1]], candidates[order[1:]])[ordered[:-1] == ordered[1:]]
    return [_pairs(steps[:-1], steps[1:]), skips[skips[:, 0].argsort()]]


def factorial_chain(length: int, chains: int, *, device: Device = "cpu") -> list[Tensor]:
    """Couple chains step by step (Sutton, McCallum and Rohanimanesh, 2007). Step t of chain c is ``t * chains + c``.

    There is a group for the moves of each chain, and then one that joins each chain to the next at the same step.
    """
    steps = _lattice(length=length, chains=chains, device=device)
    moves = [_pairs(steps[:-1, chain], steps[1:, chain]) for chain in range(chains)]
    return moves + [_pairs(steps[:, chain], steps[:, chain + 1]) for chain in range(chains - 1)]


def _lattice(device: Device, **sizes: int) -> Tensor:
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"expected {name} of at least 1, got {size}")
    rows, columns = sizes.values()
    return torch.arange(rows * columns, device=device).view(rows, columns)


def _pairs(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first.flatten(), second.flatten()], 1)
