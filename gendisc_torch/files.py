"""Writing a file whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a place to write a draft, which takes the place of ``path`` once the block has ended well."""
    target = Path(path)
    if target.exists() and not target.is_file():  # a pipe or a device, such as /dev/stdout, must not be replaced
        yield target
        return
    target = target.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".draft") as folder:
        yield (draft := Path(folder) / target.name)
        draft.replace(target)
