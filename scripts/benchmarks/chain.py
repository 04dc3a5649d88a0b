"""Time the CRF layer beside its peers."""

import argparse
import functools
import itertools
from collections.abc import Iterator

import torch
from contenders import CONTENDERS, Problem
from racing import Race, largest_difference, make_parser, report, share_that_differ

SHAPES = ["32,128,9", "64,512,17", "256,256,48", "32,512,128"]


def races(arguments: argparse.Namespace) -> Iterator[Race]:
    """Peers that do not renormalise lose digits, and flip near ties, so their answers need only be close."""
    for task, shape, ragged in itertools.product(arguments.tasks, arguments.shapes, (False, True)):
        batch, length, tags = map(int, shape.split(","))
        problem = Problem(batch, length, tags, ragged, arguments.device)
        entrants = {name: functools.partial(CONTENDERS[name], problem, task) for name in ["gendisc", *arguments.peers]}
        with torch.set_grad_enabled(task == "loss"):
            yield Race(
                task,
                shape + " ragged" * ragged,
                entrants,
                share_that_differ if task == "viterbi" else largest_difference,
            )


if __name__ == "__main__":
    parser = make_parser(__doc__, ["loss", "marginals", "viterbi"])
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="B,T,K")
    parser.add_argument("--peers", nargs="*", choices=list(CONTENDERS)[1:], default=list(CONTENDERS)[1:])
    arguments = parser.parse_args()
    report(races(arguments), arguments)
