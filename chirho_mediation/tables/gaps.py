"""Cells that look like gaps and may be something else."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chirho_mediation.errors import DataError, listing
from chirho_mediation.notes import Note
from chirho_mediation.tables.cells import GAP_WORDS, Cells
from chirho_mediation.tables.column import TRUTH

UNCALCULATED = "#UNCALCULATED!"  # stands for a formula whose value the workbook does not hold
_ERROR = re.compile(r"#[¡¿]?[^\W\d][\w/]*[!?]|Err:\d{3}|#{4,}")


def check_gap_words(name: str, cells: Cells, declared: str | None, place: Callable[[int], str]) -> list[Note]:
    """Refuse spreadsheet errors, and an NA that may be a code, as it is for Namibia and North America."""
    if not cells.vocabulary:
        return []
    _refuse_spreadsheet_errors(name, cells, place)
    levels = [word for word in cells.vocabulary if word.lower() in GAP_WORDS]
    if levels:
        message = (
            f"In {name}, {listing(levels)} is read as a level. If it marks a gap, add it to missing_values."
        )
        return [Note("gap_word_as_level", message)]
    if declared == "number":
        return []
    if not cells.na_is_declared:
        _refuse_na_among_codes(name, cells, place)
    return _words_read_as_gaps(name, cells)


def _refuse_spreadsheet_errors(name: str, cells: Cells, place: Callable[[int], str]) -> None:
    errors = [i for i, word in enumerate(cells.vocabulary) if _ERROR.fullmatch(word)]
    if not errors:
        return
    rows = np.flatnonzero(np.isin(cells.words, errors))
    if not rows.size:
        return
    word = cells.vocabulary[cells.words[rows[0]]]
    if word == UNCALCULATED:
        raise DataError(
            f"{name!r} has a formula with no stored value on {place(rows[0])}; "
            "open the workbook in a spreadsheet program, recalculate it and save it"
        )
    raise DataError(
        f"{name!r} is the spreadsheet error {word} on {place(rows[0])}. Correct it or, if it marks a gap, "
        "add it to missing_values"
    )


def _words_read_as_gaps(name: str, cells: Cells) -> list[Note]:
    """Say which words were read as gaps in a column of words, where `null`, for example, may be a genotype.

    NaN and NA need no note, since programs write them for gaps. NA does need one among levels in capitals.
    """
    routine = ("NaN", "nan") if all(map(str.isupper, cells.vocabulary)) else ("NaN", "nan", "NA")
    if all(word in routine for word in cells.gap_words):
        return []
    words = listing(map(repr, cells.gap_words))
    as_level = f"If it is a level, set types={{{name!r}: 'text'}}"
    if len(set(cells.vocabulary)) == 1 and np.isnan(cells.numbers).all():
        raise DataError(
            f"{name!r} holds only {cells.vocabulary[0]!r} and {words}, which is ambiguous. {as_level}; "
            "if it marks a gap, add it to missing_values"
        )
    return [Note("word_as_gap", f"In {name}, {words} is read as a gap. {as_level}.")]


def _refuse_na_among_codes(name: str, cells: Cells, place: Callable[[int], str]) -> None:
    for spelling, pattern in (("NA", "[A-Z]{2}"), ("Na", "[A-Z][a-z]"), ("na", "[a-z]{2}")):
        codes = [
            w for w in cells.vocabulary if len(w) == 2 and re.match(pattern, w) and w.lower() not in TRUTH
        ]
        if codes and np.isnan(cells.numbers).all():
            texts = pc.utf8_trim_whitespace(pc.cast(cells.source.cells, pa.large_string()))
            row = pc.index(texts, spelling).as_py()
            if row >= 0:
                raise DataError(
                    f"{name!r} is {spelling!r} on {place(row)}, which is ambiguous among codes such as "
                    f"{listing(codes, 3)}. If it is a level, set types={{{name!r}: 'text'}}; if it marks a gap, "
                    f"set missing_values={{{name!r}: [{spelling!r}]}}"
                )
