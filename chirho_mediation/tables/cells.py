"""Sorting each cell into a gap, a number or a word."""

from collections.abc import Collection, Mapping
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
_FIRST_CELLS = 50  # these are tried first, since they usually settle a question about a whole column


@dataclass(frozen=True, eq=False)
class Cells:
    """A row has a number, or a word (its position in `vocabulary`, else -1), or neither."""

    numbers: np.ndarray
    words: np.ndarray
    vocabulary: tuple[str, ...]
    source: RawColumn
    notes: tuple[Note, ...] = ()
    na_is_declared: bool = False  # missing_values includes NA
    gap_words: tuple[str, ...] = ()  # the GAP_WORDS that were read as gaps by default, as spelt


def codes_to_gaps(numbers: np.ndarray, codes: Collection[float]) -> np.ndarray:
    """Put NaN in place of the missing-value codes, whether they were stored in double or in single precision."""
    is_code = np.isin(numbers, [*codes, *np.array(codes, np.float32)])
    return np.where(is_code, np.nan, numbers)


class _Scan:
    """One column whose decimal mark is not yet chosen.

    `marks` are the decimal marks that its cells prove. `plain` holds its numbers if every cell is a plain number or a
    gap. Otherwise `texts` holds its distinct cells, and `rows` each row's position among them, or -1 for a gap.
    """

    def __init__(
        self,
        name: str,
        raw: RawColumn,
        table: RawTable,
        codes: tuple[object, ...],
        declared: str | None,
        keep_case: bool,
    ) -> None:
        self.name = name
        self.raw = raw
        self.table = table
        is_text = declared != "number" if raw.categories else declared == "text"
        as_words = is_text or declared == "identifier"
        self.marks = {"."} if raw.proves_point else set()
        code_texts, self.missing_numbers = _missing_codes(codes, raw, keep_case)
        self.plain = raw.cells if isinstance(raw.cells, np.ndarray) else None
        if self.plain is not None:
            return
        cells: pa.Array = raw.cells
        coded = pa.types.is_dictionary(cells.type)
        text = pc.utf8_trim_whitespace(cells.dictionary if coded else cells)
        lower = pc.utf8_lower(text)
        is_code = pc.is_in(text if keep_case else lower, pa.array(code_texts, text.type))
        gap_words = () if is_text else GAP_WORDS
        gaps = pa.array(GAP_SIGNS + gap_words, text.type)
        spelt = text
        text = pc.if_else(pc.or_(pc.is_in(lower, gaps), is_code), None, text)
        self.na_is_declared = "na" in map(str.lower, code_texts)
        if not as_words and not coded and self._read_plainly(text):
            return
        is_gap_word = pc.and_not(pc.is_in(lower, pa.array(gap_words, text.type)), is_code)
        self.gap_words = tuple(pc.unique(spelt.filter(is_gap_word)).to_pylist())
        encoded = text.dictionary_encode()
        self.texts = encoded.dictionary
        self.rows = np.asarray(pc.fill_null(encoded.indices, -1))
        if coded:
            self.rows = self.rows[np.asarray(cells.indices)]
        self.readings = read_numbers(self.texts)
        self.as_words = as_words
        self.marks = {mark for mark in ".," if self.readings.needs(mark).any() and not as_words}

    def _read_plainly(self, text: pa.Array) -> bool:
        """Set `plain` and return True if every cell is a plain number, and no point could be grouping thousands."""
        try:
            numbers = np.array(pc.cast(text, pa.float64()))
        except pa.ArrowInvalid:
            return False
        with_point = text.filter(pc.match_substring(text, "."))
        if len(with_point):
            if _all_might_be_grouped(with_point[:_FIRST_CELLS]) and _all_might_be_grouped(with_point):
                return False
            self.marks = {"."}
        self.plain = numbers
        return True

    def settle(self, declared: str | None, elsewhere: set[str]) -> Cells:
        """Read the cells, given the decimal mark that the user declared and those that the table's columns prove."""
        if self.plain is not None:
            if declared == "," and self.marks and self.table.place_word == "line":
                has_point = np.asarray(pc.match_substring(self.raw.cells, "."))
                self._refuse(int(np.argmax(has_point)), "decimal is ','")
            numbers = self.plain
            if self.missing_numbers:
                numbers = codes_to_gaps(numbers, self.missing_numbers)
            return Cells(numbers, np.full(len(numbers), -1, dtype=np.int8), (), self.raw)
        mark = "." if self.as_words else self._decimal_mark(declared, elsewhere)
        values = self.readings.by_mark[mark]
        is_gap = np.isin(values, self.missing_numbers)
        values = np.where(is_gap | self.as_words, np.nan, values)
        is_word = np.isnan(values) & ~is_gap
        vocabulary = tuple(map(tidy, self.texts.filter(pa.array(is_word, pa.bool_())).to_pylist()))
        # A gap's position is -1, which picks the entry that is appended.
        words = np.append(word_positions(is_word), -1)[self.rows]
        numbers = np.append(values, np.nan)[self.rows]
        notes = self._check_units(values, numbers)
        return Cells(numbers, words, vocabulary, self.raw, notes, self.na_is_declared, self.gap_words)

    def _decimal_mark(self, declared: str | None, elsewhere: set[str]) -> str:
        """Choose the column's decimal mark, and refuse a column that mixes the two or could have either."""
        marks = self.marks | {declared} if declared else self.marks
        if len(marks) > 1:
            counts = {mark: self.readings.needs(mark)[self.rows[self.rows >= 0]].sum() for mark in ".,"}
            usual = declared or max(counts, key=lambda mark: counts[mark])
            has_other_mark = self.readings.needs("," if usual == "." else ".")
            self._refuse(self._first_row(has_other_mark), f"the column's decimal mark is {usual!r}")
        if self.marks == {","} and "." in elsewhere and not declared and self.table.point_is_decimal:
            self._refuse_lists()
        if marks:
            return next(iter(marks))
        ambiguous = self.readings.ambiguous
        if not ambiguous.any():
            return "."
        if len(elsewhere) == 1:
            return next(iter(elsewhere))
        commas = ambiguous & np.asarray(pc.match_substring(self.texts, ","))
        if self.table.point_is_decimal and not elsewhere and not commas.any():
            return "."
        row = self._first_row(ambiguous)
        raise DataError(
            f"{self._where(row)}, which is ambiguous: a fraction, or grouped thousands. "
            "Name the file's decimal mark with decimal='.' or decimal=','"
        )

    def _refuse_lists(self) -> None:
        """Refuse a column whose only commas are as in 1,3, which may be the answers to a 'tick all that apply'."""
        needs_comma = self.readings.needs(",")
        is_list = needs_comma & np.asarray(pc.match_substring_regex(self.texts, "^[0-9],[0-9]$"))
        if (is_list == needs_comma).all():
            self._refuse(
                self._first_row(is_list),
                "other columns have a decimal point, so it may be a list (types can make it text)",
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

    def _first_row(self, marked_texts: np.ndarray) -> int:
        return int(np.argmax(np.append(marked_texts, False)[self.rows]))

    def _where(self, row: int) -> str:
        return f"{self.name!r} is {self.raw.cells[row].as_py()!r} on {self.table.place_word} {self.table.places[row]}"

    def _refuse(self, row: int, reason: str) -> None:
        raise DataError(
            f"{self._where(row)}, but {reason}; write the column's numbers in one way "
            "or, if the row is not data, name it in skip_lines"
        )


def _missing_codes(
    codes: tuple[object, ...], raw: RawColumn, keep_case: bool
) -> tuple[list[str], list[float]]:
    """Return the texts and the numbers that mark a gap. A value with a label may be named by its code or its label."""

    def normalised(text: str) -> str:
        return tidy(text) if keep_case else tidy(text).lower()

    texts = [normalised(str(code)) for code in codes]
    texts += [normalised(label) for code, label in raw.replaced.items() if normalised(code) in texts]
    numbers: list[float] = []
    if texts:
        numbers.extend(read_numbers(pa.array(texts, pa.string())).by_mark["."])
    numbers += [float(text) for text in texts if text.lower() in ("inf", "-inf")]
    numbers += [code for code, label in raw.labels.items() if normalised(label) in texts]
    return texts, numbers


def _all_might_be_grouped(texts: pa.Array) -> bool:
    return pc.all(pc.match_substring_regex(texts, MIGHT_BE_GROUPED)).as_py()


def word_positions(is_word: np.ndarray) -> np.ndarray:
    """Number the marked texts from 0, and give the others -1."""
    return np.where(is_word, np.cumsum(is_word) - 1, -1)


def sort_cells(table: RawTable, positions: Mapping[str, int], reading: Reading) -> dict[str, Cells]:
    """A column whose numbers could take either decimal mark follows the columns that leave no doubt."""
    scans = {}
    for name, position in positions.items():
        raw = table.columns[position]
        codes = (*reading.missing_values.get(None, ()), *reading.missing_values.get(name, ()))
        scans[name] = _Scan(name, raw, table, codes, reading.kind_of(name), reading.letter_case == "keep")
    proven = set().union(*(scan.marks for scan in scans.values()))
    return {name: scan.settle(reading.decimal, proven) for name, scan in scans.items()}
