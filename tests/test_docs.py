"""The examples in the README and the docs run, and their links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from chirho_mediation.api.cli.main import main
from chirho_mediation.study.options.config import parse_yaml
from chirho_mediation.study.options.options import Options

ROOT = Path(__file__).parents[1]
each_page = pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name
)


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    )


@each_page
@pytest.mark.example
def test_examples_run(page, tmp_path, monkeypatch):
    for folder in ("data", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {"__name__": "example"})
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("chirho-mediation "):
            assert main(shlex.split(line, comments=True)[1:]) == 0, line
    for block in blocks(page, "yaml"):
        Options.checked({"treatment": "x", "mediators": "m", "outcome": "y"} | parse_yaml(block, page.name))


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ], anchor


def test_every_option_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    assert [name for name in Options.model_fields if f"`{name}`" not in text] == []
