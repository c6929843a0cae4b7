"""Sorting each cell into a gap, a number or a word."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chirho_mediation.errors import DataError
from chirho_mediation.notes import Note
from chirho_mediation.tables.names import tidy
from chirho_mediation.tables.numbers import MIGHT_BE_GROUPED, clashing_rows, read_numbers
from chirho_mediation.tables.raw import RawColumn, RawTable, Reading

GAP_SIGNS = ("", ".", "#n/a", "#null!", "<na>", *(f".{c}" for c in "abcdefghijklmnopqrstuvwxyz"))
GAP_WORDS = ("na", "n/a", "nan", "null")  # these are levels in a column that is known to be text


@dataclass(frozen=True, eq=False)
class Cells:
    """A row has a number, or a word (its position in `vocabulary`, else -1), or neither."""

    numbers: np.ndarray
    words: np.ndarray
    vocabulary: tuple[str, ...]
    source: RawColumn
    notes: tuple[Note, ...] = ()
    na_is_declared: bool = False  # missing_values has it
    gap_words: tuple[str, ...] = ()  # those of GAP_WORDS that were read as gaps, unasked, as they are spelt


class _Scan:
    """One column, with its decimal mark still open. `marks` are those that it proves."""

    def __init__(
        self,
        name: str,
        raw: RawColumn,
        table: RawTable,
        codes: tuple[object, ...],
        declared: str | None,
        keep_case: bool,
    ) -> None:
        self.name, self.raw, self.table = name, raw, table
        is_text = declared != "number" if raw.categories else declared == "text"
        as_words = is_text or declared == "identifier"
        self.marks = {"."} if raw.proves_point else set()
        fold = str if keep_case else str.lower
        typed = [fold(tidy(str(code))) for code in codes]
        typed += [fold(tidy(label)) for code, label in raw.replaced.items() if fold(tidy(code)) in typed]
        numbers = read_numbers(pa.array(typed, pa.string())).by_mark["."] if typed else ()
        self.missing_numbers = [
            *numbers,
            *(float(code) for code in typed if code.lower() in ("inf", "-inf")),
            *(v for v, label in raw.labels.items() if fold(tidy(label)) in typed),
        ]
        self.plain = raw.cells if isinstance(raw.cells, np.ndarray) else None
        if self.plain is not None:
            return
        cells: pa.Array = raw.cells
        coded = pa.types.is_dictionary(cells.type)
        text = pc.utf8_trim_whitespace(cells.dictionary if coded else cells)
        lower = pc.utf8_lower(text)
        is_code = pc.is_in(text if keep_case else lower, pa.array(typed, text.type))
        gaps = pa.array(GAP_SIGNS if is_text else GAP_SIGNS + GAP_WORDS, text.type)
        spelt = text
        text = pc.if_else(pc.or_(pc.is_in(lower, gaps), is_code), None, text)
        self.na_is_declared = "na" in map(str.lower, typed)
        if not as_words and not coded and self._read_plainly(text):
            return
        is_gap_word = pc.and_not(pc.is_in(lower, pa.array(() if is_text else GAP_WORDS, text.type)), is_code)
        self.gap_words = tuple(pc.unique(spelt.filter(is_gap_word)).to_pylist())
        encoded = text.dictionary_encode()
        self.texts, self.rows = encoded.dictionary, np.asarray(pc.fill_null(encoded.indices, -1))
        if coded:
            self.rows = self.rows[np.asarray(cells.indices)]
        self.readings = read_numbers(self.texts)
        self.as_words = as_words
        self.marks = {mark for mark in ".," if self.readings.needs(mark).any() and not as_words}

    def _read_plainly(self, text: pa.Array) -> bool:
        try:
            numbers = np.array(pc.cast(text, pa.float64()))
        except pa.ArrowInvalid:
            return False
        with_point = text.filter(pc.match_substring(text, "."))
        if len(with_point):
            if all(
                pc.all(pc.match_substring_regex(t, MIGHT_BE_GROUPED)).as_py()
                for t in (with_point[:50], with_point)
            ):
                return False
            self.marks = {"."}
        self.plain = numbers
        return True

    def settle(self, declared: str | None, elsewhere: set[str]) -> Cells:
        if self.plain is not None:
            if declared == "," and self.marks and self.table.place_word == "line":
                self._refuse(
                    int(np.argmax(np.asarray(pc.match_substring(self.raw.cells, ".")))), "decimal is ','"
                )
            numbers = self.plain
            if self.missing_numbers:
                numbers = np.where(
                    np.isin(numbers, [*self.missing_numbers, *np.array(self.missing_numbers, np.float32)]),
                    np.nan,
                    numbers,
                )
            return Cells(numbers, np.full(len(numbers), -1, dtype=np.int8), (), self.raw)
        values = self.readings.by_mark["." if self.as_words else self._mark(declared, elsewhere)]
        is_gap = np.isin(values, self.missing_numbers)
        values = np.where(is_gap | self.as_words, np.nan, values)
        is_word = np.isnan(values) & ~is_gap
        vocabulary = tuple(map(tidy, self.texts.filter(pa.array(is_word, pa.bool_())).to_pylist()))
        words = np.append(np.where(is_word, np.cumsum(is_word) - 1, -1), -1)[self.rows]
        numbers = np.append(values, np.nan)[self.rows]
        notes = self._check_units(values, numbers)
        return Cells(numbers, words, vocabulary, self.raw, notes, self.na_is_declared, self.gap_words)

    def _mark(self, declared: str | None, elsewhere: set[str]) -> str:
        if len(self.marks | set(declared or "")) > 1:
            counts = {mark: self.readings.needs(mark)[self.rows[self.rows >= 0]].sum() for mark in ".,"}
            usual = declared or max(counts, key=lambda mark: counts[mark])
            odd = self.readings.needs("," if usual == "." else ".")
            self._refuse(self._first(odd), f"the column's decimal mark is {usual!r}")
        if self.marks == {","} and "." in elsewhere and not declared and self.table.point_is_decimal:
            lists = self.readings.needs(",") & np.asarray(
                pc.match_substring_regex(self.texts, "^[0-9],[0-9]$")
            )
            if (lists == self.readings.needs(",")).all():  # the answers to a 'tick all that apply'
                self._refuse(
                    self._first(lists),
                    "other columns have a decimal point, so it may be a list (types can make it text)",
                )
        if proven := declared or next(iter(self.marks), None):
            return proven
        unsure = self.readings.ambiguous
        if not unsure.any():
            return "."
        if len(elsewhere) == 1:
            return next(iter(elsewhere))
        commas = unsure & np.asarray(pc.match_substring(self.texts, ","))
        if self.table.point_is_decimal and not elsewhere and not commas.any():
            return "."
        row = self._first(unsure)
        raise DataError(
            f"{self._where(row)}, which is ambiguous: a fraction, or grouped thousands. "
            "Name the file's decimal mark with decimal='.' or decimal=','"
        )

    def _check_units(self, values: np.ndarray, numbers: np.ndarray) -> tuple[Note, ...]:
        """`values` has a number for each distinct text, and `numbers` one for each row."""
        counted = ~np.isnan(values) & (values != 0)
        units = set(pc.unique(self.readings.units.filter(pa.array(counted, pa.bool_()))).to_pylist()) - {""}
        if units:
            rows = clashing_rows(self.readings.units.to_numpy(zero_copy_only=False)[self.rows], numbers)
            if rows:
                self._refuse(rows[1], f"it is {self.raw.cells[rows[0]].as_py()!r} above, in another unit")
        return tuple(
            Note("units_read", f"{self.name} is read as written, without its sign: 12 {unit} is 12.")
            for unit in units
        )

    def _first(self, texts: np.ndarray) -> int:
        return int(np.argmax(np.append(texts, False)[self.rows]))

    def _where(self, row: int) -> str:
        return f"{self.name!r} is {self.raw.cells[row].as_py()!r} on {self.table.place_word} {self.table.places[row]}"

    def _refuse(self, row: int, reason: str) -> None:
        raise DataError(
            f"{self._where(row)}, but {reason}; write the column's numbers in one way "
            "or, if the row is not data, name it in skip_lines"
        )


def sort_cells(table: RawTable, positions: Mapping[str, int], reading: Reading) -> dict[str, Cells]:
    """A column whose numbers could take either decimal mark follows the columns that leave no doubt."""
    scans = {}
    for name, position in positions.items():
        raw = table.columns[position]
        codes = (*reading.missing_values.get(None, ()), *reading.missing_values.get(name, ()))
        scans[name] = _Scan(name, raw, table, codes, reading.kind_of(name), reading.letter_case == "keep")
    proven = set().union(*(scan.marks for scan in scans.values()))
    return {name: scan.settle(reading.decimal, proven) for name, scan in scans.items()}
