"""Packed files."""

import bz2
import gzip
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

from chirho_mediation.errors import DataError, listing
from chirho_mediation.tables.limits import BLOCK_BYTES, MAX_BYTES, check_size, unpacked_limit

_OPENERS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """Give the file itself or, if it is packed, a private copy of what it holds, with that file's suffix."""
    size = path.stat().st_size
    suffix = path.suffix.lower()
    check_size(size, MAX_BYTES)
    if suffix not in (".zip", *_OPENERS):
        yield path
        return
    if suffix == ".zip":
        name, stream = _only_member(path)
    else:
        name = path.stem
        stream = _OPENERS[suffix](path)
    with stream, TemporaryDirectory() as folder:
        plain = Path(folder, "table" + Path(name).suffix)
        with plain.open("wb") as copy:
            for block in iter(lambda: stream.read(BLOCK_BYTES), b""):
                check_size(copy.tell() + len(block), unpacked_limit(size))
                copy.write(block)
        yield plain


def _only_member(path: Path) -> tuple[str, Any]:
    with ZipFile(path) as archive:
        # macOS adds hidden files to every archive.
        names = [n for n in archive.namelist() if not n.endswith("/") and not Path(n).name.startswith(".")]
        if len(names) != 1:
            raise DataError(
                f"{path} must hold one file, but holds {listing(names) or 'none'}; unpack it and name the table"
            )
        return names[0], archive.open(names[0])
