"""What analyses gave, as rows of a table. `series` and `member` say which analysis a row belongs to."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from chirho_mediation.effects.effect import FIGURES, Effect
from chirho_mediation.estimators.stacks.effects import Figures
from chirho_mediation.notes import Note

# The columns of a test: its number within the analysis, and the p-values of the paths to and from the mediator.
TEST_COLUMNS = ["test", "first", "second"]


def codes(notes: Iterable[Note]) -> str:
    return " ".join(dict.fromkeys(note.code for note in notes if note.code != "proportion_not_meaningful"))


def stacked_figures(effects: Sequence[Effect]) -> Figures:
    """Those of one analysis, as a stack of one."""
    by_effect = [[*(getattr(effect, name) for name in FIGURES), not effect.caveat] for effect in effects]
    values = np.array([by_effect], dtype=float)
    is_sound = np.ones(1, dtype=bool)
    return Figures([e.key for e in effects], values, [e.is_ratio for e in effects], is_sound, ~is_sound)


def results_table(
    series: int, members: Sequence[str], figures: Figures, rows: Sequence[int], notes: Sequence[str]
) -> pd.DataFrame:
    count = len(figures.keys)
    notes = [
        " ".join(dict.fromkeys([*of_member.split(), "terms_added"])) if has_term else of_member
        for of_member, has_term in zip(notes, figures.has_probable_term, strict=True)
    ]
    table = pd.DataFrame(figures.values.reshape(-1, len(FIGURES) + 1), columns=[*FIGURES, "meaningful"])
    return table.assign(
        series=series,
        member=np.repeat(np.array(members, dtype=object), count),
        effect=[str(key) for key in figures.keys] * len(members),
        rows=np.repeat(rows, count),
        notes=np.repeat(np.array(notes, dtype=object), count),
    )


def refused(series: int, members: Sequence[str], error: str) -> pd.DataFrame:
    return pd.DataFrame({"series": series, "member": members, "error": error})


def tested(
    series: int, members: Sequence[str], keys: Mapping[str, int], p_values: np.ndarray
) -> pd.DataFrame:
    """`keys` gives each indirect effect the number of its test. `p_values` are [members, tests, 2]."""
    tests = list(keys.values())
    table = pd.DataFrame(p_values[:, tests].reshape(-1, 2), columns=TEST_COLUMNS[1:])
    return table.assign(
        series=series,
        member=np.repeat(np.array(members, dtype=object), len(keys)),
        effect=list(keys) * len(members),
        test=np.tile(tests, len(members)),
    )


def with_tests(table: pd.DataFrame, tests: pd.DataFrame) -> pd.DataFrame:
    return table.merge(tests, how="left", on=["series", "member", "effect"])


def with_member_tests(
    table: pd.DataFrame,
    series: int,
    members: Sequence[str],
    tests: Sequence[tuple[dict[str, int], np.ndarray]],
) -> pd.DataFrame:
    """`tests` has for each member its keys, which are the same for all, and its p-values, [1, tests, 2]."""
    keys, _ = tests[0]
    p_values = np.concatenate([of_member for _, of_member in tests])
    return with_tests(table, tested(series, members, keys, p_values))
