"""Write what is made from the code: ``python -m scripts.generate``, or ``make generated``."""

import re
import subprocess
import sys
from pathlib import Path

from benchmarks.timing import markdown
from chirho_mediation.api.signatures import KEYWORDS
from chirho_mediation.estimators.answer import ESTIMATORS
from chirho_mediation.estimators.support import CONFLICTS
from chirho_mediation.study.features import OF_TOTAL_EFFECTS, TOTAL_EFFECT
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.options.other_options import EffectOptions

ROOT = Path(__file__).parents[1]
KEYWORDS_FILE = ROOT / "chirho_mediation" / "api" / "keywords.py"
LIMITS_FILE = ROOT / "docs" / "limits.md"
KEYWORDS_HEAD = '''\
"""The options, for type checkers. `make generated` writes this file from their definition; do not edit it."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, Literal, Required, TypedDict
'''


def keywords_source() -> str:
    lines = [KEYWORDS_HEAD]
    for kind, keywords in KEYWORDS.items():
        lines.append(f"class {kind}Keywords(TypedDict, total=False):")
        for name in keywords.fields:
            annotation = keywords.type_of(name)
            lines.append(
                f"    {name}: Required[{annotation}]"
                if name in keywords.required
                else f"    {name}: {annotation}"
            )
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(KEYWORDS_FILE)]
    return subprocess.run(
        formatter, input="\n".join(lines), capture_output=True, text=True, check=True
    ).stdout


def limits_page() -> str:
    """The page as it is, with its two generated tables made afresh."""
    page = LIMITS_FILE.read_text(encoding="utf-8")
    for table in (estimator_table(), conflict_table()):
        header = table.partition("\n")[0]
        old = re.search(rf"^{re.escape(header)}\n(\|.*\n)*", page, re.MULTILINE)
        assert old, f"{LIMITS_FILE} has no table that starts with {header}"
        page = f"{page[: old.start()]}{table}\n{page[old.end() :]}"
    return page


def estimator_table() -> str:
    """Each row is in the shorter of two forms: what it takes, or what it does not."""
    known = frozenset().union(*(estimator.supports for estimator in ESTIMATORS.values()))
    only_in_mediate = Options.model_fields.keys() - EffectOptions.model_fields.keys()
    rows = []
    for estimator in ESTIMATORS.values():
        takes = estimator.supports - {TOTAL_EFFECT}
        lacks = known - estimator.supports
        if TOTAL_EFFECT not in estimator.supports:
            lacks -= OF_TOTAL_EFFECTS
        elif not takes & only_in_mediate:
            lacks = known
        text = f"only {listed(takes)}" if len(takes) < len(lacks) else f"all but {listed(lacks)}"
        rows.append({"Estimator": spelt(estimator.noun), "Takes": text})
    return markdown(rows)


def conflict_table() -> str:
    rows = [
        {
            "This": listed(conflict.first),
            "Cannot go with": listed(conflict.second),
            "Because": conflict.reason,
        }
        for conflict in CONFLICTS
    ]
    return markdown(rows)


def listed(features) -> str:
    return ", ".join(map(spelt, sorted(features, key=lambda feature: ("(" in feature, feature))))


def spelt(feature: str) -> str:
    """What users type is set as code, and a description is not."""
    return feature.replace("|", "\\|") if " " in feature else f"`{feature}`"


if __name__ == "__main__":
    KEYWORDS_FILE.write_text(keywords_source(), encoding="utf-8")
    LIMITS_FILE.write_text(limits_page(), encoding="utf-8")
