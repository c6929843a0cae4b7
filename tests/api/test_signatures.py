"""The options that `help` and a type checker show are those that the functions take."""

import inspect
import pydoc

import pytest

import chirho_mediation as cm
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.options.other_options import EffectOptions
from chirho_mediation.study.question import Question
from scripts import generate


def test_the_generated_files_are_current():
    assert generate.KEYWORDS_FILE.read_text(encoding="utf-8") == generate.keywords_source()
    assert generate.LIMITS_FILE.read_text(encoding="utf-8") == generate.limits_page()


@pytest.mark.parametrize(
    ("function", "options"), [(cm.mediate, Options), (cm.effect, EffectOptions), (cm.Result.query, Question)]
)
def test_help_names_and_describes_every_option(function, options):
    parameters = inspect.signature(function).parameters
    page = " ".join(pydoc.render_doc(function, renderer=pydoc.plaintext).split())
    for name, field in options.model_fields.items():
        assert parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
        assert field.description.partition("; repeat")[0] in page  # that ending is for flags
    assert "docs/" not in page
