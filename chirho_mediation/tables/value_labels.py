"""The labels that Stata and SPSS put on codes."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from chirho_mediation.errors import DataError, listing
from chirho_mediation.notes import Note
from chirho_mediation.tables.column import TRUTH, Column, number_label
from chirho_mediation.tables.levels import text_column
from chirho_mediation.tables.names import tidy


def distinct_labels(labels: Mapping[Any, str], codes: Iterable[Any]) -> dict[Any, str]:
    """Return the labels of the codes that occur. A blank label is dropped, and a shared one has its code added."""
    occurring = set(codes)
    tidied = {code: tidy(label) for code, label in labels.items() if code in occurring and tidy(label)}

    def meaning(label: str) -> str:
        return number_label(TRUTH[label.casefold()]) if label.casefold() in TRUTH else label.casefold()

    unlabelled_texts = [code for code in occurring - set(tidied) if isinstance(code, str)]
    uses = Counter(map(meaning, [*tidied.values(), *unlabelled_texts]))
    distinct = {}
    for code, label in tidied.items():
        if uses[meaning(label)] == 1:
            distinct[code] = label
        else:
            code_text = code if isinstance(code, str) else number_label(code)
            distinct[code] = f"{label} ({code_text})"
    return distinct


def labelled_column(column: Column, given: Mapping[float, str]) -> tuple[Column, list[Note]]:
    """Value labels make levels, in the order of their codes, if every value has one."""
    labels = distinct_labels(given, column.distinct[np.isin(column.distinct, list(given))])
    if len(labels) < len(column.distinct):
        unlabelled = column.distinct[~np.isin(column.distinct, list(labels))]
        margin = max(np.ptp(unlabelled) / 4, 1)
        for code, label in labels.items():
            is_near = unlabelled[0] - margin <= code <= unlabelled[-1] + margin
            is_only_negative = code < 0 <= unlabelled[0]
            if not is_near or is_only_negative:
                raise DataError(
                    f"{column.name!r} holds numbers, but {code:g} is labelled {label!r}. If it marks a gap, add it "
                    f"to missing_values; if it is a true value, set types={{{column.name!r}: 'number'}}"
                )
        if not labels:
            return column, []
        shown = listing(f"{code:g} = {label}" for code, label in labels.items())
        message = f"{column.name} is read as numbers, because only some of its values have labels: {shown}."
        return column, [Note("partly_labelled", message)]
    vocabulary = [labels[code] for code in column.distinct]
    words = np.where(column.gaps, -1, np.searchsorted(column.distinct, column.values))
    text, notes = text_column(column.name, words, vocabulary, tuple(vocabulary), "keep")
    codes = {label: code for code, label in labels.items()}
    is_indicator = column.is_indicator and len(text.levels) == 2
    return replace(text, kind="boolean" if is_indicator else text.kind, ordered=True, codes=codes), notes
