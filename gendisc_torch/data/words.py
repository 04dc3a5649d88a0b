"""Splitting text into words, in any script."""

import functools
import re
import unicodedata

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, Burmese, Khmer, Japanese and Chinese, which put no spaces between words."""


def fold(text: str) -> str:
    """Return text in lower case, with accents composed in one way."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).lower()


def terms(text: str) -> list[str]:
    """Return a text's words of two or more characters in lower case. Unspaced scripts give characters and their pairs.

    >>> terms("A Café, 東京都")
    ['café', '東', '京', '都', '東京', '京都']
    """
    if text.isascii():  # the general pattern gives the same, more slowly
        return _ASCII_TERM.findall(text.lower())
    found = []
    for run, word in _patterns()[0].findall(fold(text)):
        found += [word] if word else [*run, *(run[place : place + 2] for place in range(len(run) - 1))]
    return found


def split_words(sentence: str) -> list[str]:
    """Split at spaces, and set apart the punctuation at either end of a word, and English clitics.

    >>> split_words("She didn't pay (it's $3.50).")
    ['She', 'did', "n't", 'pay', '(', 'it', "'s", '$', '3.50', ')', '.']
    """
    return [part for token in _patterns()[1].findall(sentence) for part in _CLITIC.split(token) if part]


_ASCII_TERM = re.compile(r"\w{2,}", re.ASCII)
_CLITIC = re.compile(r"(?<=\w)(n['\u2019]t|['\u2019](?:s|re|ve|ll|d|m))$", re.IGNORECASE)


@functools.cache
def _patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    marks = "".join(chr(code) for code in range(0x300, 0x10000) if unicodedata.category(chr(code))[0] == "M")
    letter = rf"[\w{marks}]"  # to Python a vowel sign is no part of a word
    term = rf"([{_UNSPACED}]+)|((?:(?![{_UNSPACED}]){letter}){{2,}})"
    return re.compile(term), re.compile(rf"[@#]?{letter}(?:\S*{letter})?|\.{{2,}}|\S")
