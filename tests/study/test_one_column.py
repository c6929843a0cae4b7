"""A list, where an option takes one column."""

import pandas as pd
import pytest

from chirho_mediation.errors import OptionError
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.options.other_options import BatchOptions

ROLES = {"treatment": "x", "mediators": "m", "outcome": "y"}


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"treatment": ["a", "b"]}, r"batch with vary=\{'treatment'"),
        ({"outcome": ("time", "died")}, r"batch with vary=\{'outcome'.*'event'"),
        ({"outcome": pd.Index(["a", "b"])}, r"batch with vary=\{'outcome'"),
        ({"cluster": ["school", "class"]}, r"\(1 \| column\)"),
        ({"weights": ["a", "b"]}, "multiply them"),
        ({"moderator": ["a", "b"]}, "the others in covariates"),
        ({"strata": {"a", "b"}}, "Join them"),
        ({"instrument": ["a", "b"]}, "one score"),
        ({"equations": {"y": {"event": ["died", "relapsed"]}}}, "0 for a censored time"),
        ({"equations": {"y": {"trials": ["a", "b"]}}}, "Choose one"),
        ({"outcome": ["y"]}, "write 'y' without brackets"),
        ({"weights": pd.Series([0.5, 2.0, 1.5])}, "not its values"),
    ],
)
def test_the_message_says_what_to_do(given, advice):
    with pytest.raises(OptionError, match=f"takes the name of one column.*{advice}"):
        Options.checked(ROLES | given)


def test_groups_of_a_batch():
    with pytest.raises(OptionError, match="'by' takes the name of one column.*Join them"):
        BatchOptions.checked({"by": ["sex", "site"]})


def test_a_column_may_be_called_as_an_option_is():
    with pytest.raises(OptionError, match="'labels.outcome' cannot be"):
        Options.checked(ROLES | {"labels": {"outcome": ["a", "b"]}})
