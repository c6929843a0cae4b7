"""From bytes to text.

A file is split into cells as bytes, and each distinct value is decoded alone. So files that were joined read
right even if one was UTF-8 and the other Windows-1252.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
from bs4.dammit import EncodingDetector, UnicodeDammit

from chirho_mediation.errors import DataError

BYTES = "latin-1"  # reads each byte as one character, so nothing is lost before `decode`


def decode(raw: bytes, encoding: str | None = None) -> str:
    if encoding:
        return raw.decode(encoding)
    # A byte order mark, else UTF-8 if the bytes are valid in it. Statistical detectors garble short UTF-8 files.
    return UnicodeDammit(raw, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


def decode_cell(cell: str) -> str:
    """Decode a cell that was read as BYTES."""
    return cell if cell.isascii() else decode(cell.encode(BYTES))


@contextmanager
def transcoded(path: Path, encoding: str | None) -> Iterator[Path]:
    """Give the file itself or, if its encoding is named or marked as another, a private copy in UTF-8."""
    with path.open("rb") as stream:
        marked = EncodingDetector.strip_byte_order_mark(stream.read(4))[1]
    if not encoding and marked in (None, "utf-8"):
        yield path
        return
    with TemporaryDirectory() as folder:
        with (
            path.open(encoding=encoding or marked, newline="") as source,
            Path(folder, "table").open("w", encoding="utf-8", newline="") as copy,
        ):
            shutil.copyfileobj(source, copy)
        yield Path(copy.name)


def decode_column(cells: pa.Array, place: Callable[[int], str] | None) -> pa.Array:
    """Decode binary cells. Given each row's `place`, refuse two encodings that may have split a level."""
    coded = pa.types.is_dictionary(cells.type)
    with suppress(pa.ArrowInvalid):
        return cells.cast(pa.dictionary(pa.int32(), pa.large_string()) if coded else pa.large_string())
    if not coded:
        cells = cells.dictionary_encode()
    values = cells.dictionary.to_pylist()
    texts = [decode(value) for value in values]
    from_utf8 = {text for text, value in zip(texts, values, strict=True) if text.encode() == value}
    from_other = {text for text, value in zip(texts, values, strict=True) if text.encode() != value}
    only_utf8 = from_utf8 - from_other
    only_other = from_other - from_utf8
    if place and only_other and not all(text.isascii() for text in only_utf8):
        is_other = np.array([text in only_other for text in texts])
        row = int(np.argmax(is_other[np.asarray(cells.indices)]))
        raise DataError(
            f"the file mixes encodings: {place(row)} is not UTF-8, as other lines are; save it all as UTF-8"
        )
    return pa.array(texts, pa.large_string()).take(cells.indices)
