"""Numbers as people write them: decimal commas, grouped thousands, percent and currency signs."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

DAYS = "days"  # the unit of a duration
MIGHT_BE_GROUPED = r"^[+-]?[1-9][0-9]{0,2}\.[0-9]{3}$"
CURRENCY = r"(?:US|CA|AU|NZ|HK|R|A|C)?\p{Sc}|USD|EUR|GBP|CHF"
_UNIT = f"%|{CURRENCY}"
_PARTS = (
    rf"^(?P<open>\(?)(?P<sign>[+-]?) ?(?P<before>{_UNIT}|) ?(?P<inner_sign>[+-]?)"
    rf"(?P<digits>[0-9.,](?:[0-9.,'’ ]*[0-9.,])?(?:[eE][+-]?[0-9]+)?) ?(?P<after>{_UNIT}|)(?P<close>\)?)$"
)


def _grammar(decimal: str) -> str:
    """Return the pattern of an unsigned number with this decimal mark, with or without grouped thousands."""
    groupers = [re.escape(mark) for mark in ",. '’" if mark != decimal]
    grouped = [f"[1-9][0-9]{{0,2}}(?:{mark}[0-9]{{3}})+" for mark in groupers]
    if decimal == ".":
        grouped.append("[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}")  # lakhs and crores
    point = re.escape(decimal)
    plain = f"(?:[0-9]+(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][+-]?[0-9]+)?"
    return f"^(?:{plain}|(?:{'|'.join(grouped)})(?:{point}[0-9]*)?)$"


@dataclass(frozen=True, eq=False)
class Readings:
    """Each text as a number under either decimal mark, NaN where it is none, and the unit that it carries."""

    by_mark: dict[str, np.ndarray]
    units: pa.Array

    def needs(self, mark: str) -> np.ndarray:
        """Mark the texts that are numbers only under this decimal mark."""
        return ~np.isnan(self.by_mark[mark]) & np.isnan(self.by_mark["," if mark == "." else "."])

    @property
    def ambiguous(self) -> np.ndarray:
        """Mark the texts, such as 1,234, that are different numbers under the two marks."""
        return (self.by_mark["."] < self.by_mark[","]) | (self.by_mark["."] > self.by_mark[","])


def clashing_rows(units: np.ndarray, numbers: np.ndarray) -> list[int]:
    """Return the first row in each of two units that cannot share a column, if there are such."""
    counted = np.flatnonzero(~np.isnan(numbers) & (numbers != 0))
    coded = pa.array(units[counted], pa.string()).dictionary_encode()
    names = coded.dictionary.to_pylist()
    _, first_positions = np.unique(np.asarray(coded.indices), return_index=True)
    first_rows = counted[first_positions].tolist()
    # An amount may lack its currency's sign, but 0.5 beside 5% could be on either scale.
    if "" in names and "%" not in names and DAYS not in names:
        del first_rows[names.index("")]
    return first_rows[:2] if len(first_rows) > 1 else []


def read_numbers(texts: pa.Array) -> Readings:
    spaced = pc.replace_substring_regex(texts, r"[\s\p{Z}]+", " ")
    parts = pc.extract_regex(pc.replace_substring_regex(pc.utf8_trim(spaced, " "), "[−–]", "-"), _PARTS)

    def part(name: str) -> pa.Array:
        return pc.fill_null(pc.struct_field(parts, name), "")

    def has(name: str, mark: str) -> np.ndarray:
        return np.asarray(pc.equal(part(name), mark))

    signs = [~has("sign", ""), ~has("inner_sign", ""), has("open", "(")]
    well_formed = (has("open", "(") == has("close", ")")) & (np.sum(signs, axis=0) <= 1)
    well_formed &= has("before", "") | has("after", "")
    sign = np.where(has("sign", "-") | has("inner_sign", "-") | has("open", "("), -1.0, 1.0)
    by_mark = {}
    for mark in ".,":
        fits = pc.and_(
            pc.match_substring_regex(part("digits"), _grammar(mark)), pa.array(well_formed, pa.bool_())
        )
        bare = pc.replace_substring_regex(pc.if_else(fits, part("digits"), None), f"[^0-9eE+{mark}-]", "")
        by_mark[mark] = sign * np.asarray(pc.cast(pc.replace_substring(bare, ",", "."), pa.float64()))
    return Readings(by_mark, pc.if_else(pc.equal(part("before"), ""), part("after"), part("before")))
