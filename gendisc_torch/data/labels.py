"""The names of labels, and their numbers."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence

from gendisc_torch.chain import schemes
from gendisc_torch.chain.schemes import Role
from gendisc_torch.data.examples import Examples
from gendisc_torch.data.source import fault, quote

MOST_LABELS, MOST_TAGS = 1000, 500
"""More than this in a file is taken for a wrong column."""


def mark_spans(tags: Collection[str]) -> bool:
    """Return whether ``tags`` are like O, B-PER and I-PER."""
    try:
        parsed = [schemes.parse(tag) for tag in tags]
    except ValueError:
        return False
    return any(kind for _, kind in parsed) or {Role.BEGIN, Role.INSIDE} <= {role for role, _ in parsed}


def count_spans(predicted: Sequence[str], gold: Sequence[str], lengths: Sequence[int]) -> tuple[int, int, int]:
    """Return how many spans are right, predicted and true, in sentences of those ``lengths`` laid end to end."""
    bounds = list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))
    found, true = (
        {(first, span) for first, stop in bounds for span in schemes.find_spans(tags[first:stop])}
        for tags in (predicted, gold)
    )
    return len(found & true), len(found), len(true)


def unify_spellings(examples: Examples, known: Sequence[str] = ()) -> None:
    """Merge labels that differ only in letter case or a final full stop, into a ``known`` one or else the commonest."""
    counts, usual = Counter(examples.flat_labels()), {_key(label): label for label in known}
    renamed = {label: usual.setdefault(_key(label), label) for label, _ in counts.most_common() if label not in known}
    if changes := {label: other for label, other in renamed.items() if label != other}:
        shown = ", ".join(f"{quote(label)} as {quote(other)}" for label, other in itertools.islice(changes.items(), 3))
        examples.notes.append(f"Labels spelt in two ways are read as one: {shown}{', …' * (len(changes) > 3)}.")
        rows = examples.labels or []
        examples.labels = [
            changes.get(own, own) if examples.schema else [changes.get(t, t) for t in own] for own in rows
        ]


def require_few_labels(examples: Examples) -> None:
    """Refuse what is more likely a column of measurements, names or words than of labels."""
    labels = examples.flat_labels()
    count, limit = len(set(labels)), MOST_LABELS if examples.schema else MOST_TAGS
    if count > limit or count > max(100, len(labels) // 2):
        unit = "labels" if examples.schema else "tags"
        cause = f"the column of {unit} holds {count:,} different {unit} among {len(labels):,}, which is too many"
        raise fault(examples.source, None, f"{cause}: is it the right one? Choose it with the label option")


def choose_scheme(examples: Examples, asked: str | None) -> str | None:
    """Return the scheme whose constraints the models get: the one ``asked`` for, or one that the tags obey."""
    if examples.schema or examples.are_images or asked == "none":
        return None
    if asked is not None:
        require_scheme(examples, asked)
        return asked
    if mark_spans(set(examples.flat_labels())):
        for scheme in ("BIO", "BIOES", "BILOU", "BMES"):
            if _first_fault(examples, scheme) is None:
                return scheme
        examples.notes.append("The tags mark spans, but obey no one scheme, so no move is ruled out.")
    return None


def require_scheme(examples: Examples, scheme: str) -> None:
    if found := _first_fault(examples, scheme):
        raise fault(examples.source, *found)


def _first_fault(examples: Examples, scheme: str) -> tuple[int, str] | None:
    edge, sound = (Role.OUTSIDE, ""), set()
    for tags, lines in zip(examples.labels or [], examples.lines, strict=True):
        for time, pair in enumerate(itertools.pairwise([None, *tags, None])):
            if pair in sound:
                continue
            (before, after), line = pair, lines[min(time, len(tags) - 1)]
            try:
                parsed = [edge if tag is None else schemes.parse(tag, scheme) for tag in pair]
            except ValueError as error:
                return line, str(error)
            if not schemes.may_follow(parsed[0], parsed[1], scheme):
                move = (
                    "end a sentence" if after is None else f"follow {quote(before)}" if before else "start a sentence"
                )
                return line, f"in {scheme}, {quote(after or before)} cannot {move}"
            sound.add(pair)
    return None


def _key(label: str) -> str:
    """Single characters are told apart: a and A may well be two classes."""
    return label if len(label.rstrip(".")) < 2 else label.casefold().removesuffix(".")


def conform(examples: Examples, known: Sequence[str], scheme: str | None) -> None:
    """Spell a test file's labels as in training, check the ``scheme`` that was asked for, and note new labels."""
    unify_spellings(examples, known)
    if scheme not in (None, "none") and not (examples.schema or examples.are_images):
        require_scheme(examples, str(scheme))
    note_unseen(examples, known)


def note_unseen(examples: Examples, known: Sequence[str]) -> int:
    """Return how many labels never occur in training, and note them."""
    familiar = set(known)
    unseen = Counter(label for label in examples.flat_labels() if label not in familiar)
    shown = ", ".join(quote(label) for label, _ in unseen.most_common(5)) + ", …" * (len(unseen) > 5)
    note = f"Cases whose label never occurs in training count as errors: there are {unseen.total():,} ({shown})."
    if unseen and note not in examples.notes:
        examples.notes.append(note)
    return unseen.total()
