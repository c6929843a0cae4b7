import base64
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from io import BytesIO
from pathlib import Path
from xml.etree import ElementTree

import docx
import numpy as np
import pandas as pd
import pytest
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch

import chirho_mediation as cm
from benchmarks.cohorts import Cohort
from chirho_mediation.api.cli.main import main
from chirho_mediation.study.options.config import read_config
from tests.api.batches.test_batch import FIXED, genes
from tests.studies import linear, mediate, mixed

SCRIPT, MONEY = "<script>", "$x_1$ & 50%"


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("paper"), mixed(300)
    data.loc[::9, "y"] = np.nan
    data.loc[5, "z"] = 1.2345678
    data.rename(columns={"m": SCRIPT, "y": MONEY, "g": "=SUM(A1)"}).to_csv(folder / "study.csv", index=False)
    result = mediate(
        folder / "study.csv", mediators=[SCRIPT], outcome=MONEY, covariates=["z", "=SUM(A1)"], draws=200
    )
    return result, result.report(folder)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_opens_with_the_finding_and_holds_nothing_else_s(reported):
    result, path = reported
    page, supplement = (Page(path.with_name(name).read_text()) for name in ("report.html", "supplement.html"))
    told = re.search(
        r"raised the probability .*? was (\S+) percentage points \(95% credible interval (.*?)\)", page.text
    )
    assert float(told[1]) == pytest.approx(100 * result.effects.loc["te", "mean"], abs=0.5)
    assert f"Total effect{told[1]}{told[2]}" in page.text
    assert [[tag for tag, _ in page.tags].count(name) for name in ("table", "img")] == [1, 1]
    assert "missing at random (Rubin, 1976)" in page.text
    assert all(part in supplement.text for part in ("rho_at_zero", "seed: 0"))
    assert "To be completed" in path.with_name("checklist.html").read_text()
    for each in (page, supplement):
        assert "1.2345" not in each.text
        assert all(
            attributes["src"].startswith("data:") for tag, attributes in each.tags if "src" in attributes
        )
        assert not any("href" in attributes for _, attributes in each.tags)


def test_the_word_document_has_the_page_s_text_and_figure(reported):
    page, file = Page(reported[1].read_text()).text, docx.Document(reported[1].with_suffix(".docx"))
    (table,), paragraphs = file.tables, [paragraph.text for paragraph in file.paragraphs]
    assert all(
        text in page for text in (*paragraphs, *(cell.text for row in table.rows for cell in row.cells))
    )
    assert paragraphs[0] == f"The effect of x on {MONEY}, through {SCRIPT}"
    assert len(file.inline_shapes) == 1
    assert "fldChar" not in file.element.xml


def config(name):
    path, options = read_config(Path(__file__).parents[2] / "configs" / f"{name}.yaml")
    return cm.mediate(path, **options, draws=200)


def total(data=mixed, **options):
    return cm.effect(data(), **{"treatment": "x", "outcome": "y", "draws": 200} | options)


KINDS = {
    "moderated": (lambda: config("process_14"), "varied with support", "Hayes AF"),
    "serial": (lambda: config("process_6"), "starting with strain", "Daniel RM"),
    "diary": (lambda: config("diary"), "random slopes for conflict", "Bauer DJ"),
    "hazards": (
        lambda: cm.mediate(
            *(study := Cohort("late", 400).study(np.random.default_rng(0)))[:1],
            **study[1] | {"horizon": [2, 3]},
            scale="hazard_ratio",
            draws=200,
        ),
        "a cumulative hazard ratio of",
        "Robins JM",
    ),
    "odds": (
        lambda: mediate(mixed(), scale="odds_ratio", post_treatment="k", draws=200),
        "ratios of the odds that y = 1",
        "VanderWeele TJ, Vansteelandt",
    ),
    "multiply robust": (
        lambda: mediate(mixed(), estimator="multiply_robust", learner="linear", draws=200),
        "confidence interval",
        "Shpitser I",
    ),
    "arms": (
        lambda: mediate(mixed(), treatment="k", control="bus", draws=200),
        "k (foot versus bus)",
        "Pearl J",
    ),
    "adjusted": (lambda: total(covariates="z"), "effect on the treated", "Robins JM"),
    "instrument": (
        lambda: total(lambda: mixed(2000).assign(z=lambda d: d.z > 0), instrument="z"),
        "among compliers",
        "Balke A",
    ),
    "front door": (lambda: total(graph="x -> m -> y; x <-> y"), "front-door criterion", "Causal diagrams"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_reads_as_a_paper(kind, tmp_path):
    make, *expected = KINDS[kind]
    result = make()
    page = Page(result.report(tmp_path, *[False] * isinstance(result, cm.Result)).read_text())
    text = page.text.partition("Results")[2]
    assert all(part in text for part in expected)
    assert [[tag for tag, _ in page.tags].count(name) for name in ("table", "img")] == [1, 1]
    assert re.findall(r"seed|cpu|\de-\d|Try |Write |\w\(\)|tnie|pnde|nan|None|of the probability", text) == []
    body, _, references = text.partition("References")
    assert set(re.findall(r", (\d{4})\)", body)) == set(re.findall(r" (\d{4})[;.]", references))
    assert not re.search(
        r"\de-\d", Page((tmp_path / "supplement.html").read_text()).text.partition("Reproducibility")[0]
    )


def test_the_diagram_has_the_fitted_arrows_and_the_effects_that_were_asked_for():
    def drawn(result):
        axes = result.plot("diagram").axes[0]
        arrows = [p for p in axes.patches if isinstance(p, FancyArrowPatch) and p.get_edgecolor()[0] == 0]
        return len(arrows), " ".join(" ".join(text.get_text() for text in axes.texts).split())

    data = mixed()
    options = {"mediators": ["m", "k"], "draws": 100, "equations": {"m": "x", "k": "x", "y": "m + k"}}
    assert drawn(mediate(data, **options))[0] == 4
    count, text = drawn(serial := config("process_6"))
    assert (count, "via" in text) == (6, False)
    assert f"path {serial.effects['mean']['path[sleep]']:.3f}" in text
    assert f"{serial.paths().coefficients[3][1]:.3f}" in text
    reverse = mediate(linear(a=1), control=1, treated=0, flexible=False, interaction=False, draws=100)
    assert re.match(
        rf"{reverse.paths().coefficients[1][0]:.2f} {reverse.paths().coefficients[0][0]:.2f} ",
        drawn(reverse)[1],
    )
    assert drawn(config("process_58"))[0] == 3 + 2
    text = drawn(mediate(data, post_treatment="k", scale="ratio", draws=100))[1]
    assert all(
        part in text for part in ("interventional indirect effect", "confounder", "ratios of the probability")
    )


def test_names_stay_text_in_plots_latex_and_csv(reported):
    folder = reported[1].parent
    drawn = [
        "".join(node.itertext())
        for node in ElementTree.parse(folder / "figures/diagram.svg").iter("{http://www.w3.org/2000/svg}text")
    ]
    assert {SCRIPT, MONEY} <= set(drawn)
    latex = (folder / "tables/coefficients.tex").read_text()
    assert r"\$x\_1\$ \& 50\%" in latex
    assert r"\textless{}script\textgreater{}" in latex
    assert "'=SUM(A1) = north" in set(pd.read_csv(folder / "tables/sample.csv").variable)
    assert (folder / "figures/forest.pdf").read_bytes().startswith(b"%PDF")
    assert (folder / "figures/forest.png").read_bytes().startswith(b"\x89PNG")


def test_its_config_reproduces_the_effects(reported, tmp_path):
    result, path = reported
    assert main(["run", str(path.parent / "config.yaml"), "--out", str(tmp_path / "again")]) == 0
    assert cm.load(tmp_path / "again").draws[result.draws.columns].equals(result.draws)
    assert main(["report", str(tmp_path / "again"), "--out", str(tmp_path / "paper"), "--no-refit"]) == 0
    assert (tmp_path / "paper/tables/effects.csv").read_bytes() == (
        path.parent / "tables/effects.csv"
    ).read_bytes()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_real_browser(reported, tmp_path):
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    command = [
        "chromium",
        "--headless",
        "--no-first-run",
        *(f"--disable-{what}" for what in quiet),
        f"--user-data-dir={tmp_path}",
    ]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    options = {"capture_output": True, "text": True, "check": True, "timeout": 180}
    page = Page(subprocess.run([*command, "--dump-dom", reported[1].as_uri()], **options).stdout)
    assert "script" not in dict(page.tags)
    assert f"on {MONEY}" in page.text
    assert f"through {SCRIPT}" in page.text
    images = [
        base64.b64decode(attributes["src"].partition(",")[2]) for tag, attributes in page.tags if tag == "img"
    ]
    assert [ElementTree.fromstring(image).tag[-3:] for image in images] == ["svg"]
    # How many pages the text fills depends on the fonts. So count its words, and print all else with no text.
    assert len(page.text.split()) < 1500
    bare = tmp_path / "bare.html"
    html = reported[1].read_text(encoding="utf-8")
    bare.write_text(html.replace("</style>", "* { font-size: 0 !important; }</style>"), encoding="utf-8")
    subprocess.run([*command, f"--print-to-pdf={tmp_path / 'out.pdf'}", bare.as_uri()], **options)
    assert len(re.findall(rb"/Type /Page\b", (tmp_path / "out.pdf").read_bytes())) == 1


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dose", {}),
        ("moderator", {"column": "z"}),
        ("moderator", {"column": "=SUM(A1)"}),
        ("individuals", {"of": "counterfactual"}),
    ],
)
def test_other_plots_are_grey(reported, kind, options):
    from matplotlib.image import imread

    figure = reported[0].plot(kind, **options)
    picture = imread(BytesIO(figure.rendered("png", 40)))
    assert picture[..., 0].min() < 0.5
    assert np.ptp(picture[..., :3], axis=-1).max() < 0.01


def test_the_forest_and_the_screen_draw_the_figures(reported):
    result = reported[0]
    assert result.plot("forest", effects=["te", "tnie"]).axes[0].lines[0].get_xdata() == pytest.approx(
        result.effects.loc[["te", "tnie"], "mean"]
    )
    screen = cm.plot_screen(cm.batch(genes(), vary={"mediators": "gene_*"}, **FIXED))
    assert [text.get_text() for text in screen.axes[0].texts] == ["gene_0"]
    with pytest.raises(cm.OptionError, match="did you mean 'forest'"):
        result.plot("forrest")


@pytest.mark.parametrize("count", [4, 20])
def test_no_arrow_passes_behind_a_box_and_long_labels_fit(count):
    names = [f"a rather long name for the questionnaire's mediator number {n}" for n in range(count)]
    data = linear(300).join(
        pd.DataFrame(np.random.default_rng(1).normal(size=(300, count + 1)), columns=[*names, "z"])
    )
    result = mediate(data, mediators=names, covariates=["z"], draws=50)
    figure = result.plot("diagram")
    figure.draw_without_rendering()
    axes = figure.axes[0]
    boxes = [patch.get_bbox().padded(-0.02) for patch in axes.patches if isinstance(patch, FancyBboxPatch)]
    arrows = [
        p.get_path() for p in axes.patches if isinstance(p, FancyArrowPatch) and p.get_edgecolor()[0] == 0
    ]
    assert len(arrows) > 2 * min(count, 12)
    for arrow in arrows:
        points = np.vstack([curve(np.linspace(0, 1, 50)) for curve, code in list(arrow.iter_bezier())[:2]])
        assert not any(box.count_contains(points) for box in boxes)
    for drawn in (figure, result.plot("forest")):
        drawn.draw_without_rendering()
        for text in (*drawn.axes[0].texts, *(drawn.axes[0].get_yticklabels() if drawn is not figure else ())):
            assert drawn.bbox.count_contains(text.get_window_extent().corners()) == 4
