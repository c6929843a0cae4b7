"""A typed column, and the table of the columns that a model uses."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from typing import Literal

import numpy as np

from chirho_mediation.errors import MAX_LISTED, OptionError, listing
from chirho_mediation.notes import Note
from chirho_mediation.tables.names import tidy

Value = bool | int | float | str
TRUTH = {"false": 0.0, "no": 0.0, "true": 1.0, "yes": 1.0}


def number_label(value: float) -> str:
    """Write a number as a person would type it: 3, not 3.0."""
    return f"{value:.15g}"


@dataclass(frozen=True, eq=False)
class Column:
    """One variable.

    `values` is float64 with NaN for a gap. A text column holds positions in `levels`. A boolean
    column holds 0 and 1, acts as those numbers in a formula, and keeps its two words in `levels`.
    """

    name: str
    kind: Literal["number", "boolean", "text"]
    values: np.ndarray
    levels: tuple[str, ...] = ()
    ordered: bool = False  # the source stated the order of `levels`
    title: str = ""  # the name as the source spells it
    codes: Mapping[str, float] = field(default_factory=dict)  # the source's number for each labelled level
    description: str = ""  # its variable label, in Stata, SPSS or SAS

    @cached_property
    def gaps(self) -> np.ndarray:
        return np.isnan(self.values)

    @cached_property
    def distinct(self) -> np.ndarray:
        """The observed values, sorted."""
        return np.unique(self.values[~self.gaps])

    @property
    def is_indicator(self) -> bool:
        """Whether it is 0/1, false/true or no/yes, so that the user need not say which value is treated."""
        return self.kind != "text" and np.array_equal(self.distinct, [0, 1])

    @property
    def is_whole(self) -> bool:
        """Whether it has three or more whole numbers, which could be codes."""
        return not self.levels and len(self.distinct) > 2 and not (self.distinct % 1).any()

    def label(self, value: float) -> str:
        return self.levels[int(value)] if self.levels else number_label(value)

    def describe_values(self) -> str:
        if self.kind == "number" and len(self.distinct) > MAX_LISTED:
            return f"values from {self.distinct[0]:g} to {self.distinct[-1]:g}"
        return "the values " + listing(self.label(value) for value in self.distinct)

    def encode(self, value: Value, option: str) -> float:
        """Return what stands in `values` for a value that the user typed in `option`."""
        text = tidy(str(self.as_labels([value], option)[0]))
        if text in self.levels:
            return float(self.levels.index(text))
        number = _as_number(text)
        if self.codes and text.casefold() not in TRUTH and number is not None:
            text = next((level for level, code in self.codes.items() if code == number), text)
            number = None
        if self.kind == "text" or (self.codes and number is None):
            alike = [
                position
                for position, level in enumerate(self.levels)
                if level.casefold() == text.casefold() or (number is not None and _as_number(level) == number)
            ]
            if len(alike) == 1:
                return float(alike[0])
        elif number is not None and (self.kind == "number" or number in (0, 1)):
            # A label shows 15 digits, so a number that was copied from one must match the value that it rounds.
            near = self.distinct[np.abs(self.distinct - number) <= 1e-14 * abs(number)]
            return float(near[0]) if len(near) == 1 and number_label(near[0]) == text else number
        raise OptionError(
            f"{option}={value!r} is not a value of {self.name!r}, which has {self.describe_values()}"
        )

    def as_labels(self, values: Sequence[Value], option: str) -> list[Value]:
        """Return the labels that a user's values mean, in a column whose value labels are themselves numbers.

        The values are read all as labels or all as codes. If both readings fit, text is read as a label.
        """
        label_by_number = {}
        for label in self.codes:
            number = _as_number(label)
            if number is not None and label.casefold() not in TRUTH:
                label_by_number[number] = label
        if not label_by_number:
            return list(values)
        label_by_code = {code: label for label, code in self.codes.items()}
        numbers = {}  # the values that could be a label or a code, by position
        for position, value in enumerate(values):
            number = _as_number(str(value))
            if number in label_by_number or number in label_by_code:
                numbers[position] = number
        readings = [
            [labels[numbers[i]] if i in numbers else value for i, value in enumerate(values)]
            for labels in (label_by_number, label_by_code)
            if all(number in labels for number in numbers.values())
        ]
        if readings and (readings[0] == readings[-1] or all(isinstance(values[i], str) for i in numbers)):
            return readings[0]
        shown = listing(f"{number_label(code)} = {label!r}" for code, label in label_by_code.items())
        problem = "could be labels or codes" if readings else "mixes labels and codes"
        raise OptionError(
            f"{option}: {listing(values)} {problem} of {self.name!r}, whose labels are {shown}. Write labels as "
            f"text, in quotes; or, to use the codes, set types={{{self.name!r}: 'number'}}"
        )

    def take(self, rows: np.ndarray) -> "Column":
        """Keep some rows, and forget the levels that none of them has."""
        part = replace(self, values=self.values[rows])
        if self.kind != "text" or len(part.distinct) == len(self.levels):
            return part
        return part.with_levels(part.distinct)

    def with_levels(self, order: np.ndarray) -> "Column":
        """Return a text column whose levels are the given values, in that order."""
        by_size = np.argsort(order)
        codes = np.full(len(self.values), np.nan)
        codes[~self.gaps] = by_size[np.searchsorted(order[by_size], self.values[~self.gaps])]
        return replace(self, kind="text", values=codes, levels=tuple(self.label(value) for value in order))


def _as_number(text: str) -> float | None:
    try:
        number = float(TRUTH.get(text.casefold(), text))
    except ValueError:
        return None
    return number if np.isfinite(number) else None


@dataclass(frozen=True, eq=False)
class Table:
    """Columns of equal length, by name. `places` gives each row's number in its source."""

    columns: Mapping[str, Column]
    places: np.ndarray
    place_word: str = "row"
    aliases: Mapping[str, str] = field(default_factory=dict)  # other spellings of the names
    notes: tuple[Note, ...] = ()
    origin: str = ""  # the file's name, without its folder
    header: tuple[str, ...] = ()  # all of the source's columns, until they have been looked over

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, name: str) -> Column:
        return self.columns[self.resolve(name)]

    def resolve(self, name: str) -> str:
        return self.aliases.get(name, name)

    def place(self, row: int) -> str:
        """Say where a user finds a row: 'line 12'."""
        return f"{self.place_word} {self.places[row]}"

    def observed(self, names: tuple[str, ...] | list[str]) -> np.ndarray:
        """Mark the rows with no gap in any of these columns."""
        seen = np.ones(len(self), dtype=bool)
        for name in names:
            seen &= ~self[name].gaps
        return seen

    def empty(self, names: Iterable[str]) -> np.ndarray:
        """Mark the rows that have none of these columns."""
        is_empty = np.ones(len(self), dtype=bool)
        for name in names:
            is_empty &= self[name].gaps
        return is_empty

    def take(self, keep: np.ndarray) -> "Table":
        """Keep the rows that a boolean mask marks."""
        if keep.all():
            return self
        columns = {name: column.take(keep) for name, column in self.columns.items()}
        return replace(self, columns=columns, places=self.places[keep])

    def digest(self) -> str:
        """A hash of the typed columns, which is the same however the file was saved."""
        digest = sha256()
        for name, column in self.columns.items():
            digest.update(json.dumps([name, column.kind, column.levels]).encode())
            digest.update(np.where(column.gaps, np.nan, column.values).tobytes())
        return digest.hexdigest()

    def with_column(self, column: Column) -> "Table":
        return replace(self, columns={**self.columns, column.name: column})
