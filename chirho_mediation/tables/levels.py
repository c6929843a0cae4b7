"""From words to levels: which spellings are one level, and in what order they stand."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping

import numpy as np

from chirho_mediation.errors import DataError, listing
from chirho_mediation.notes import Note
from chirho_mediation.tables.column import TRUTH, Column
from chirho_mediation.tables.names import tidy


def text_column(
    name: str, words: np.ndarray, vocabulary: list[str], stated: tuple[str, ...], letter_case: str | None
) -> tuple[Column, list[Note]]:
    """`words` holds positions in `vocabulary`, or -1. `stated` is the source's order of levels, if it has one."""
    counts: Counter[str] = Counter()
    rows_by_position = np.bincount(words[words >= 0], minlength=len(vocabulary))
    for word, count in zip(vocabulary, rows_by_position, strict=True):
        if count:
            counts[word] += int(count)
    truth = {word: TRUTH.get(word.casefold(), {"0": 0.0, "1": 1.0}.get(word)) for word in counts}
    is_boolean = None not in truth.values()
    groups: dict[object, list[str]] = {}  # each level's spellings, the commonest first
    for word in sorted(counts, key=lambda word: (-counts[word], word)):
        key: object
        if is_boolean:
            key = truth[word]
        elif letter_case == "keep":
            key = word
        else:
            key = _spelling(word)
        groups.setdefault(key, []).append(word)
    merged = [spellings for spellings in groups.values() if len(spellings) > 1]
    if not is_boolean and letter_case is None:
        _refuse_codes(name, merged)

    if is_boolean:
        ordered = [groups.get(0.0, ["no"]), groups.get(1.0, ["yes"])]
    else:
        rank = {tidy(word): position for position, word in enumerate(stated)}
        ordered = sorted(groups.values(), key=lambda group: (rank.get(group[0], 0), _natural(group[0])))
    code: Mapping[str, float] = {word: float(i) for i, group in enumerate(ordered) for word in group}
    values = np.array([*(code.get(word, np.nan) for word in vocabulary), np.nan])[words]
    column = Column(name, "boolean" if is_boolean else "text", values, tuple(group[0] for group in ordered))
    if not merged:
        return column, []
    shown = listing((" = ".join(map(repr, spellings)) for spellings in merged), 5)
    message = f"In {name}, these spellings were merged into one level each: {shown}."
    return column, [Note("levels_merged", message)]


def _spelling(word: str) -> str:
    """Ignore case, the width of letters, and a full stop after a word."""
    return re.sub(r"(?<=[^\W\d]{3})\.$", "", unicodedata.normalize("NFKC", word).casefold())


def _refuse_codes(name: str, merged: list[list[str]]) -> None:
    for spellings in merged:
        if any(map(_is_code, spellings)):
            raise DataError(
                f"{name!r} has the values {listing(map(repr, sorted(spellings)))}, which differ only in letter case "
                "and may be distinct codes; say which with letter_case='keep' or letter_case='merge'"
            )


def _is_code(text: str) -> bool:
    """Tell `Aa`, `AaBb` and `A/a` from `Low` and `MALE`."""
    if text.casefold() in TRUTH:
        return False
    runs = re.findall(r"[^\W\d_]+", text)
    if all(len(run) <= 2 or (len(run) == 3 and len(set(run.casefold())) < 3) for run in runs):
        return True
    return len(text) <= 8 and text not in (text.lower(), text.upper(), text.capitalize(), text.title())


def _natural(text: str) -> tuple[list[str], str]:
    """Sort 'grade 2' before 'grade 10'."""
    parts = re.split("([0-9]+)", text.casefold())
    padded = [part.zfill(20) if part.isdigit() else part for part in parts]
    return padded, text
