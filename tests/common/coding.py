"""How a study is written down: its columns' names, units and levels. None of it should change an answer."""

import re
from dataclasses import dataclass, field
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Coding:
    """Every mapping is keyed by the simulator's own name for a column."""

    names: dict[str, str] = field(default_factory=dict)
    levels: dict[str, dict[Any, Any]] = field(default_factory=dict)
    factors: dict[str, float] = field(default_factory=dict)
    offsets: dict[str, float] = field(default_factory=dict)

    def name(self, column: str) -> str:
        return self.names.get(column, column)

    def factor(self, column: str) -> float:
        return self.factors.get(column, 1)

    def value(self, column: str, value: Any) -> Any:
        if column in self.levels:
            return self.levels[column][value]
        if column in self.factors or column in self.offsets:
            return value * self.factor(column) + self.offsets.get(column, 0)
        return value

    def table(self, data: pd.DataFrame) -> pd.DataFrame:
        columns = {}
        for column, values in data.items():
            if column in self.levels:
                columns[self.name(column)] = values.map(self.levels[column])
            else:
                columns[self.name(column)] = self.value(column, values)
        return pd.DataFrame(columns)

    def quoted(self, text: str, quote: str) -> str:
        """Rename the columns of a formula or a graph, between its kind of quotes."""

        def rename(word: re.Match[str]) -> str:
            if word[0] in self.names:
                return quote + self.names[word[0]] + quote
            return word[0]

        return re.sub(r"\w+", rename, text)
