"""What columns are called, and measured in, where people read about them."""

from collections.abc import Collection, Mapping
from typing import Any

from chirho_mediation.errors import OptionError, suggestion
from chirho_mediation.study.question import Summary
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.names import loose


class Labels:
    def __init__(self, table: Table, question: Summary) -> None:
        self.table = table
        self.question = question

    def given(self, name: str) -> str:
        """The label in the options or else in the file, if there is one."""
        column = self.table.columns.get(name)
        return self._entry(self.question.labels, name) or (column.description if column else "")

    def __call__(self, name: str) -> str:
        return self.given(name) or name

    def unit(self, name: str) -> str:
        return self._entry(self.question.units, name)

    def quantity(self, name: str, value: float) -> str:
        """Write `10 years` or, with no unit, `time = 10`."""
        return f"{value:g} {self.unit(name)}" if self.unit(name) else f"{self(name)} = {value:g}"

    def axis(self, name: str) -> str:
        unit = self.unit(name)
        return f"{self(name)} ({unit})" if unit else self(name)

    def _entry(self, entries: dict[str, str], name: str) -> str:
        alike = (
            text
            for spelling, text in entries.items()
            if self.table.resolve(spelling) == name
            or (spelling not in self.table.columns and loose(spelling) == loose(name))
        )
        return entries.get(name) or next(alike, "")


def check_labels(given: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuse `labels` and `units` for a name that is not known."""
    for option in ("labels", "units"):
        for name in given.get(option) or ():
            if loose(str(name)) not in map(loose, known):
                raise OptionError(f"{option} names {name!r}; {suggestion(str(name), known, 'columns')}")
