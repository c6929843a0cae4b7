"""Matching the names that a user typed to a table's header."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache

from chirho_mediation.errors import ColumnError, DataError, listing, suggestion


def tidy(text: str) -> str:
    """Remove the differences that nobody can see."""
    if text.isascii() and "\x00" not in text:
        return " ".join(text.split())
    return " ".join(unicodedata.normalize("NFC", re.sub("[\x00\u200b\ufeff]", "", text)).split())


def loose(name: str) -> str:
    """Also ignore case, accents, and whether words are parted by spaces, dots, hyphens or underscores."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", tidy(name).casefold()))
    return re.sub(r"(?<=\w)[\s._-]+(?=\w)", " ", plain)


def locate(header: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """Return each name's position. The closest spelling wins, so `m` and `M` can be two columns."""
    spellings = (tidy, lambda name: tidy(name).casefold(), loose)

    @cache
    def index(spell: Callable[[str], str]) -> dict[str, list[int]]:
        titles: dict[str, list[int]] = {}
        for position, title in enumerate(header):
            titles.setdefault(spell(title), []).append(position)
        return titles

    def closest_matches(name: str) -> list[int]:
        for spell in spellings:
            matches = index(spell).get(spell(name))
            if matches:
                return matches
        return []

    positions = {}
    for name in names:
        matches = closest_matches(name)
        if not matches:
            known = [title[:80] for title in map(tidy, header) if title and title.isprintable()]
            error = ColumnError(f"there is no column {name!r}; {suggestion(name, known, 'columns')}")
            error.name = name
            raise error
        if len(matches) > 1:
            duplicates = listing(f"{position + 1} ({header[position]!r})" for position in matches)
            raise DataError(
                f"{name!r} is a duplicate name, which could mean columns {duplicates}; rename all but one"
            )
        positions[name] = matches[0]
    return positions
