"""The ``gendisc`` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import torch


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command. A fault in the input ends it with one line and exit status 1."""
    arguments = _parser().parse_args(argv)
    try:
        _compare(arguments)
    except (ValueError, OSError) as error:
        sys.exit(f"gendisc: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gendisc", description="Generative or discriminative? Fit both and see.")
    compare = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "compare",
        help="fit naive Bayes, logistic regression, an HMM and a CRF to one task",
        description="Print the accuracy and time of naive Bayes, logistic regression, an HMM and a CRF on one task.",
    )
    compare.add_argument(
        "train",
        nargs="?",
        type=Path,
        metavar="TRAIN",
        help="a CoNLL-U file, which may be gzipped; by default, handwritten dates",
    )
    compare.add_argument(
        "--test", type=Path, metavar="FILE", help="the file to score on; by default, a fifth of TRAIN is held out"
    )
    compare.add_argument("--json", type=Path, metavar="OUT", help="also write the results here")
    compare.add_argument(
        "--seed", type=int, default=0, help="chooses the held-out sentences, or the dates (default: 0)"
    )
    compare.add_argument("--device", choices=["cpu", "cuda"], help="by default, a GPU if there is one")
    return parser


def _compare(arguments: argparse.Namespace) -> None:
    from gendisc_torch.cli import comparison, tasks  # they load scikit-learn, which --help does without

    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda was given, but torch sees no GPU")
    if arguments.train is None and arguments.test is not None:
        raise ValueError("--test needs a TRAIN file too")
    if arguments.seed < 0:
        raise ValueError(f"--seed must not be negative, got {arguments.seed}")
    if arguments.json is not None:
        _check_output(arguments.json, [path for path in (arguments.train, arguments.test) if path is not None])

    task = (
        tasks.dates(arguments.seed)
        if arguments.train is None
        else tasks.treebank(arguments.train, arguments.test, arguments.seed)
    )
    print(comparison.describe(task), flush=True)
    report = comparison.compare(task, torch.device(device))
    print(comparison.tabulate(report))
    if arguments.json is not None:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


def _check_output(output: Path, inputs: Sequence[Path]) -> None:
    """Refuse, before any work is done, a place where the results cannot or must not go."""
    if output.is_dir() or not output.parent.is_dir():
        raise ValueError(f"--json {output}: expected a file in a folder that exists")
    if output.exists() and any(output.samefile(path) for path in inputs):
        raise ValueError(f"--json {output} would overwrite an input")
