"""A file's text, and faults that name their place in it."""

import gzip
import re
import zlib
from pathlib import Path
from typing import NamedTuple

_LINE_END = re.compile(r"\r\n?|\n")


class Source(NamedTuple):
    name: str
    lines: list[str]  # without their ends; line n is lines[n - 1]

    @classmethod
    def open(cls, path: str | Path) -> "Source":
        """Read UTF-8, gzipped if the name ends in ``.gz``."""
        data, source = Path(path).read_bytes(), cls(str(path), [])
        try:
            data = gzip.decompress(data) if str(path).lower().endswith(".gz") else data
            return cls(source.name, _LINE_END.split(data.decode("utf-8-sig")))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise source.fault(None, f"cannot be unzipped: {error}") from None
        except UnicodeDecodeError as error:
            line, byte = len((error.object[: error.start] + b".").splitlines()), error.object[error.start]
            raise source.fault(line, f"byte {byte:#x} is not UTF-8; save the file as UTF-8") from None

    @property
    def suffix(self) -> str:
        return Path(self.name.lower().removesuffix(".gz")).suffix

    def fault(self, line: int | None, cause: str) -> ValueError:
        return fault(self.name, line, cause)


def fault(name: str, line: int | None, cause: str) -> ValueError:
    return ValueError(f"{name}: {cause}" if line is None else f"{name}, line {line}: {cause}")


def quote(text: object) -> str:
    """Return a user's text fit for one line of a terminal."""
    return repr(text if not isinstance(text, str) or len(text) <= 40 else text[:39] + "…")
