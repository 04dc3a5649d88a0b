"""The recursions of a group of ``Lanes``, in probabilities that are scaled at each step (Rabiner, 1989).

Once a lane's steps have run out, it keeps its state and adds nothing.
"""

from gendisc_torch.chain.backends.numba_cpu.lanes import OPENING, SIZE, Lanes
from gendisc_torch.kernels.elementary import log
from gendisc_torch.kernels.numba_jit import Array, inline
from gendisc_torch.kernels.simd import Vector, full, load, minimum, store, where


@inline
def _message(lanes: Lanes, beliefs: Array, first: int, time: int, tag: int) -> Vector:
    """Return the mass that comes into a tag from the beliefs at ``first``. Before a row's first step they are 0."""
    num_tags, message = len(lanes.start), load(lanes.start, (tag, 0)) if time == 0 else full(beliefs, 0.0)
    for source in range(num_tags):
        message = message + load(beliefs, (first + source, 0)) * load(lanes.moves, (source * num_tags + tag, 0))
    return message


@inline
def forward(lanes: Lanes, beliefs: Array, longest: int) -> tuple[Vector, Vector]:
    """Fill the beliefs, and divide the emissions by each step's mass. Return the sum of its logs, and the least sum."""
    num_tags, logs, least = len(lanes.start), full(beliefs, 0.0), full(beliefs, 1.0)
    for time in range(longest):
        live, first = load(lanes.facts, (SIZE, 0)) > time, time * num_tags
        mass, weakest = full(beliefs, 0.0), full(beliefs, 1.0)
        for tag in range(num_tags):
            message = _message(lanes, beliefs, first, time, tag)
            belief = message * load(lanes.emissions, (first + tag, 0))
            store(beliefs, (first + num_tags + tag, 0), belief)
            mass, weakest = mass + belief, minimum(weakest, message)
        scale = 1.0 / mass
        for place in range(first, first + num_tags):
            belief = where(live, load(beliefs, (place + num_tags, 0)) * scale, load(beliefs, (place, 0)))
            store(beliefs, (place + num_tags, 0), belief)
            store(lanes.emissions, (place, 0), where(live, load(lanes.emissions, (place, 0)) * scale, 0.0))
        if time == 0:  # a start of 0 is no underflow
            weakest = weakest + load(lanes.facts, (OPENING, 0))
        logs, least = where(live, logs + log(mass), logs), where(live, minimum(least, minimum(weakest, mass)), least)
    return logs, least


@inline
def backward(lanes: Lanes, beliefs: Array, longest: int, counts: Array, counting: bool) -> None:
    """From the future in ``lanes.end``, turn the emissions into marginals, and count the moves."""
    num_tags, future, onward = len(lanes.start), lanes.end, lanes.start
    for place in range(len(counts) * counting):
        store(counts, (place, 0), 0.0)
    for time in range(longest - 1, -1, -1):
        live, first = load(lanes.facts, (SIZE, 0)) > time, time * num_tags
        for tag in range(num_tags):
            store(onward, (tag, 0), load(lanes.emissions, (first + tag, 0)) * load(future, (tag, 0)))
            store(
                lanes.emissions, (first + tag, 0), load(beliefs, (first + num_tags + tag, 0)) * load(future, (tag, 0))
            )
        for source in range(num_tags):
            message, belief = full(beliefs, 0.0), load(beliefs, (first + source, 0))
            for tag in range(num_tags):
                move, own = (source * num_tags + tag, 0), load(onward, (tag, 0))
                message = message + load(lanes.moves, move) * own
                if counting:
                    store(counts, move, load(counts, move) + belief * own)
            store(future, (source, 0), where(live, message, load(future, (source, 0))))
    for place in range(len(lanes.moves) * counting):  # the move's own factor is the same at every step
        store(counts, (place, 0), load(counts, (place, 0)) * load(lanes.moves, (place, 0)))


@inline
def transfer(lanes: Lanes, result: Array, spare: Array, longest: int) -> None:
    """Sum each piece's paths from each tag before it to each last tag, up to a factor."""
    num_tags, sums, following, scale = len(lanes.start), result, spare, full(result, 1.0)
    for place in range(num_tags**2):
        store(sums, (place, 0), (1.0 - load(lanes.facts, (OPENING, 0))) * (place % (num_tags + 1) == 0))
    for time in range(longest):
        live, mass = load(lanes.facts, (SIZE, 0)) > time, full(sums, 0.0)
        for tag in range(num_tags):
            emitted = load(lanes.emissions, (time * num_tags + tag, 0)) * scale
            for first in range(0, num_tags**2, num_tags):
                sent = where(live, _message(lanes, sums, first, time, tag) * emitted, load(sums, (first + tag, 0)))
                store(following, (first + tag, 0), sent)
                mass = mass + sent
        sums, following, scale = following, sums, 1.0 / mass
    for place in range(num_tags**2):
        store(result, (place, 0), load(sums, (place, 0)) * load(lanes.end, (place % num_tags, 0)))
