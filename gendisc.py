"""The ``gendisc`` command. It stands outside the package so that ``--help`` need not wait for torch to load."""

import argparse
import io
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

_LIGHTNING = {
    "fit": "train one model under Lightning, and save a checkpoint",
    "validate": "score a checkpoint on the validation data",
    "test": "score a checkpoint on a test file",
    "predict": "label a file with a checkpoint",
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command. A fault in the input ends it with one line and exit status 1."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label that the terminal cannot show must not end the run
    try:
        if argv and argv[0] in _LIGHTNING:
            from gendisc_torch.cli import training

            training.run(argv)
        else:
            arguments = _parser().parse_args(argv)
            from gendisc_torch.cli import comparison

            comparison.run(arguments)
    except BrokenPipeError:  # whoever reads the output has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError) as error:
        sys.exit("gendisc: error: " + "".join(own if own.isprintable() else repr(own)[1:-1] for own in str(error)))
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gendisc",
        description="Generative or discriminative? Fit both and see.",
        epilog="For example: gendisc compare FILE; gendisc fit --config crf --data.train FILE",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    compare = commands.add_parser(
        "compare",
        help="fit the models that apply to a labelled file, and score them",
        description="Score naive Bayes and logistic regression, and on tagged sentences also an HMM and a CRF.",
    )
    for name, summary in _LIGHTNING.items():
        commands.add_parser(name, help=summary)

    add = compare.add_argument
    add(
        "train",
        nargs="?",
        type=Path,
        metavar="TRAIN",
        help="CSV, TSV, JSON Lines or CoNLL; by default, handwritten dates",
    )
    add("--test", type=Path, metavar="FILE", help="the file to score on; by default, a fifth of TRAIN is held out")
    add("--json", type=Path, metavar="OUT", help="also write the results here")
    add("--save", type=Path, metavar="FOLDER", help="save each fitted model here, for gendisc predict")
    add("--plot", type=Path, metavar="OUT.png", help="draw error against training size")
    add("--draws", type=_at_least(1, int), default=10, help="draws for each size of the plot (default: 10)")
    add("--seed", type=_at_least(0, int), default=0, help="chooses what is held out and drawn (default: 0)")
    add("--device", choices=["cpu", "cuda"], help="by default, a GPU if there is one")

    add = compare.add_argument_group("the files", "A COLUMN is a name, or a number from 1.").add_argument
    add("--label", "--tag", metavar="COLUMN", help="the labels or tags")
    add("--text", "--word", metavar="COLUMN", help="the texts or words; a table's other columns are then left out")
    add("--ignore", action="append", default=[], metavar="COLUMN", help="leave this out; may be repeated")
    add(
        "--categorical", action="append", default=[], metavar="COLUMN", help="take this for categories; may be repeated"
    )
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row names the columns")
    add("--decimal", choices=[".", ","], metavar="MARK", help="a point or a comma")
    add("--format", choices=["conllu", "conll", "table", "jsonl"], help="by default the name and the contents decide")
    add("--scheme", choices=["BIO", "BIOES", "BILOU", "BMES", "none"], help="the scheme that the tags must obey")

    add = compare.add_argument_group("the models").add_argument
    add("--alpha", type=_at_least(0, float), help="smoothing (default: 1; for sequences 0.1)")
    add("--l2", type=_at_least(0, float), help="the penalty, 1/C (default: 1; for sentences 0.2)")
    add("--tied", action="store_true", help="give naive Bayes one variance for all classes")
    return parser


def _at_least(least: int, kind: Any) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"expected at least {least}, got {text}")
        return kind(text)

    return number


if __name__ == "__main__":
    main()
