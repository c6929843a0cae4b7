import json
import os
import signal
import threading
import time

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import chirho_mediation as cm
from chirho_mediation.api.batches.screening import q_values
from chirho_mediation.api.batches.tasks import Alone
from chirho_mediation.api.cli.main import main
from chirho_mediation.effects.engine import Worlds
from chirho_mediation.model import chunks
from tests.studies import NATURAL, ROLES, linear, mediate

FIXED = {"treatment": "x", "outcome": "y", "covariates": ["z", "g"]}


def genes(count=12, rows=300):
    """The treatment moves every third gene, and the first two genes move the outcome."""
    rng = np.random.default_rng(0)
    z, g, x = rng.normal(size=rows), rng.choice(list("abc"), rows), rng.integers(0, 2, rows)
    m = 0.8 * x[:, None] * (np.arange(count) % 3 == 0) + z[:, None] + rng.normal(size=(rows, count))
    y = x + (1 + x) * (m[:, 0] - z) + m[:, 1] + z + (g == "a") + rng.normal(size=rows)
    return pd.DataFrame(m * np.arange(1, count + 1) + 100).add_prefix("gene_").assign(x=x, z=z, g=g, y=y)


@pytest.mark.parametrize("options", [{}, {"control": 1, "average_over": "sample", "interaction": False}])
def test_a_stacked_screen_agrees_with_a_loop(alone, options):
    options = options | {"flexible": False}
    table = cm.batch(genes(), vary={"mediators": ["gene_*"]}, **FIXED, **options)
    assert [task.member for task in alone] == ["gene_0"] * ("interaction" in options)  # for its note
    assert list(table.mediators.unique()) == [f"gene_{n}" for n in range(12)]
    for name in ("gene_0", "gene_1", "gene_3"):
        ours = table[table.mediators == name].set_index("effect").loc[NATURAL]
        loop = cm.mediate(genes(), mediators=[name], **FIXED, **options).effects.loc[NATURAL]
        assert ((ours["mean"] - loop["mean"]).abs() < 3 * np.hypot(ours.mcse, loop.mcse)).all()
        np.testing.assert_allclose(ours.sd, loop.sd, rtol=0.08)
    assert list(table[table.q_value < 0.05].mediators) == ["gene_0"]


@pytest.mark.parametrize(
    "options", [{}, {"equations": {"y": {"family": "gaussian"}}}], ids=["stacked", "alone"]
)
def test_a_discovery_is_about_the_effect_on_its_row(options):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, 600)
    data = pd.DataFrame(x[:, None] + rng.normal(size=(600, 2)), columns=["m_control", "m_treated"])
    data = data.assign(x=x, y=np.where(x, data.m_treated, data.m_control) + rng.normal(size=600))
    for treated, acts in ((1, "m_treated"), (0, "m_control")):
        arms = {"treatment": "x", "treated": treated, "control": 1 - treated}
        table = cm.batch(data, vary={"mediators": "m_*"}, outcome="y", **arms, **options)
        assert list(table[table.q_value < 0.01].mediators) == [acts]


def test_a_bad_analysis_costs_no_other(alone):
    data = genes().assign(
        gene_2=1.0,
        gene_4=lambda d: 3 * d.z,
        gene_5=lambda d: d.gene_5.astype(object).where(d.index != 7, "oops"),
    )
    data["gene_6"] = data.gene_6.where(data.index > 5)
    table = cm.batch(data, vary={"mediators": ["gene_*"]}, **FIXED, draws=200)
    errors = table.dropna(subset="error").set_index("mediators").error
    assert list(errors.index) == ["gene_2", "gene_4", "gene_5"]
    assert "'oops' on row 8" in errors["gene_5"]
    assert table[table.effect == "tnie"]["mean"].notna().sum() == 9
    assert {"gene_6", "gene_9"}.isdisjoint(task.member for task in alone)


def test_files_formulas_and_groups_in_order(tmp_path, capsys):
    for number in (0, 1):
        linear(120, number).assign(site=["a", "b"] * 60).to_csv(tmp_path / f"wave{number}.csv", index=False)
    vary = {"data": ["wave*.csv"], "equations": [{"y": "x + m"}, {"y": "x * m"}]}
    config = {"vary": vary, "by": "site", "treatment": "x", "mediators": ["m"], "outcome": "y", "draws": 100}
    (tmp_path / "batch.yaml").write_text(json.dumps(config))
    assert main(["batch", str(tmp_path / "batch.yaml"), "--json"]) == 0
    table = pd.DataFrame(json.loads(capsys.readouterr().out)).query("effect == 'tnie'")
    assert list(table.analysis) == list(range(8))
    expected = mediate(linear(120, 1)[1::2], equations={"y": "x + m"}, draws=100).effects.loc["tnie", "mean"]
    assert table.set_index("analysis").loc[5, "mean"] == pytest.approx(expected)


def test_an_interrupted_batch_resumes_and_never_reuses_stale_work(tmp_path, alone, monkeypatch):
    data, options = (
        linear(60),
        {"treatment": "x", "mediators": "m", "outcome": "y", "vary": {"seed": range(4)}, "draws": 50},
    )
    counting = Alone.run

    def interrupted(task):
        if task.series == 2:
            raise KeyboardInterrupt
        return counting(task)

    with monkeypatch.context() as patch:
        patch.setattr(Alone, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            cm.batch(data, out=tmp_path, **options)
    resumed = cm.batch(data, out=tmp_path, **options)
    assert [task.series for task in alone] == [0, 1, 2, 3]
    pd.testing.assert_frame_equal(resumed, cm.batch(data, **options))
    assert len(pd.read_csv(tmp_path / "batch.csv")) == len(resumed)
    for changed in ({"data": data.assign(y=-data.y)}, {"data": data, "level": 0.9}):
        alone.clear()
        cm.batch(out=tmp_path, **options, **changed)
        assert len(alone) == 4


@pytest.mark.filterwarnings("ignore")
def test_a_cluster_gives_the_same_table_when_a_worker_is_killed(tmp_path):
    import psutil

    options = {
        "vary": {"seed": range(12), "mediators": ["gene_0", "gene_1"]},
        **FIXED,
        "draws": 50,
        "flexible": False,
    }
    killed = []

    def kill_one():
        while not any((tmp_path / "finished").glob("*.json")):
            time.sleep(0.01)
        workers = [
            child for child in psutil.Process().children() if "spawn_main" in " ".join(child.cmdline())
        ]
        os.kill(workers[0].pid, signal.SIGKILL)
        killed.append(len(list((tmp_path / "finished").glob("*.json"))))

    threading.Thread(target=kill_one, daemon=True).start()
    table = cm.batch(genes(), workers=2, out=tmp_path, **options)
    assert killed[0] < 12
    pd.testing.assert_frame_equal(table, cm.batch(genes(), **options), rtol=1e-6)


def test_false_discoveries_are_controlled_with_more_power_than_benjamini_hochberg():
    rng, false, found, plain = np.random.default_rng(0), [], [], []
    first, second = (np.isin(np.arange(2000) // 50, groups) for groups in ([0, 1, 2], [0, 3]))
    for _ in range(200):
        p = [2 * stats.norm.sf(np.abs(3.5 * moved + rng.normal(size=2000))) for moved in (first, second)]
        chosen = q_values(*p) < 0.1
        false.append((chosen & ~(first & second)).sum() / max(chosen.sum(), 1))
        found.append(chosen.sum())
        plain.append((stats.false_discovery_control(np.maximum(*p)) < 0.1).sum())
    assert np.mean(false) < 0.11
    assert np.mean(found) > 1.5 * np.mean(plain)


def test_power_matches_the_normal_approximation():
    def model():
        x = pyro.sample("x", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(pyro.sample("m", dist.Normal(0.4 * x, 1.0)), 1.0))

    table = cm.power(
        model, rows=[100, 300], studies=600, treatment="x", mediators="m", outcome="y", draws=400
    )
    by_effect = table.set_index(["effect", "rows"]).power
    for rows in (100, 300):
        assert by_effect["tnie", rows] == pytest.approx(stats.norm.sf(1.96 - 0.2 * np.sqrt(rows)), abs=0.08)
        assert by_effect["pnde", rows] < 0.09


def test_power_from_a_fit():
    data = linear(3000, a=0.4, b=1, direct=0)
    shift = np.diff(data.groupby("x").m.mean())[0]
    found = cm.power(mediate(data, draws=400), rows=200, studies=600).set_index("effect").power["tnie"]
    assert found == pytest.approx(stats.norm.sf(1.96 - shift / 2 * np.sqrt(200)), abs=0.08)


def test_running_out_of_memory_shrinks_the_chunks(monkeypatch):
    expected, evaluate = mediate(linear(100)).draws, Worlds.__call__

    def small_device(self, theta, given, noise):
        shape = next(iter(theta.values())).shape
        if shape[0] > 3 if len(shape) > 2 else chunks.chunk_size(noise.device) > 2**15:
            raise torch.OutOfMemoryError
        return evaluate(self, theta, given, noise)

    monkeypatch.setattr(Worlds, "__call__", small_device)
    np.testing.assert_allclose(mediate(linear(100)).draws, expected)
    assert cm.batch(genes(), vary={"mediators": "gene_*"}, **FIXED, draws=100).error.isna().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": {"mediator": ["gene_1"]}}, "did you mean 'mediators'"),
        ({"vary": {"mediators": ["prot_*"]}}, "no column matches"),
        ({"vary": {"outcome": ["z"]}}, "both fixed and varied"),
        ({"vary": {"seed": [1, 2]}}, "'mediators' is required"),
        ({"workers": 2, "scheduler": "x"}, "cannot go with scheduler"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(cm.MediationError, match=message):
        cm.batch(genes(), **FIXED, **options)


def test_a_covariate_made_from_one_candidate_fails_that_one_alone():
    data = genes(3).assign(made=lambda d: d.gene_1**2)
    table = cm.batch(data, vary={"mediators": "gene_*"}, **FIXED | {"covariates": ["made"]})
    failed = table[table.error.notna() & (table.error != "")]
    assert list(failed.mediators) == ["gene_1"]
    assert "'made' is computed from 'gene_1'" in failed.error.iloc[0]


def test_a_default_screen_fits_alone_only_what_is_promising_or_bent(alone):
    table = cm.batch(genes(60), vary={"mediators": "gene_*"}, **FIXED).query("effect == 'tnie'")
    assert "gene_0" in [task.member for task in alone]
    assert len(alone) <= 10
    assert (
        table["mean"].iloc[0]
        == cm.mediate(genes(60), mediators="gene_0", **FIXED).effects.loc["tnie", "mean"]
    )


def test_power_is_shown_with_and_without_the_interaction():
    def model():
        x = pyro.sample("x", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(0.26 * pyro.sample("m", dist.Normal(x, 1.0)), 1.0))

    table = cm.power(model, rows=120, studies=800, treatment="x", mediators="m", outcome="y", draws=400)
    found = table.set_index("effect").loc["tnie"]
    # The first path is sure, and the second has all rows without the interaction, but only the treated with it.
    forced, plain = (stats.nct.sf(2, rows - 3, 0.26 * np.sqrt(rows - 3)) for rows in (60, 120))
    assert found["power_without_interaction"] == pytest.approx(plain, abs=0.08)
    assert (forced + plain) / 2 < found["power"] < found["power_without_interaction"]
    roles = {"treatment": "x", "mediators": "m", "outcome": "y"}
    with_product = cm.power(model, rows=120, studies=800, **roles, draws=400, interaction=True)
    assert with_product.set_index("effect").power["tnie"] == pytest.approx(forced, abs=0.08)
    assert "power_without_interaction" not in cm.power(model, rows=50, studies=4, **ROLES, interaction=False)


def test_power_keeps_a_moderator_s_values_for_every_study():
    data = linear(300).assign(w=np.random.default_rng(1).normal(size=300))
    pilot = mediate(data, moderator="w", interaction=False, flexible=False, draws=100)
    power = cm.power(pilot, rows=100, studies=3).set_index("effect").power
    assert (
        power[[key for key in pilot.effects.index if key.startswith("tnie") and "vs" not in key]] == 1
    ).all()
    assert "index[w]" in power
