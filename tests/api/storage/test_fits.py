import csv
import errno
import json
import os
from pathlib import Path

import pandas as pd
import pytest
from safetensors import safe_open

import chirho_mediation as cm
from chirho_mediation.api.cli.main import main
from chirho_mediation.api.storage import archive
from chirho_mediation.report.files import spreadsheet_csv
from tests.api.storage.modules import Line
from tests.studies import NATURAL, assert_agree, linear, mediate, mixed

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def result():
    return mediate(mixed(150), mediators=["m", "k"], equations={"m": "x + center(z) * g"}, draws=100)


def test_a_loaded_fit_prints_and_answers_the_same(result, tmp_path):
    result.save(tmp_path / "new" / "fit")
    loaded = cm.load(tmp_path / "new" / "fit")
    assert (str(loaded), loaded.to_dict()) == (str(result), result.to_dict())
    question = {"control": 1, "treated": 0, "average_over": "sample"}
    assert loaded.query(**question).draws.equals(result.query(**question).draws)
    with safe_open(tmp_path / "new" / "fit", "numpy") as file:
        content = json.loads(file.metadata()["content"])
    assert (content["options"]["seed"], len(content["data_sha256"])) == (0, 64)
    assert "torch" in content["fit"]["versions"]


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.safetensors")), ids=lambda path: path.stem)
def test_saved_fits_open_whole(path, tmp_path):
    module = {"model": Line()} if path.stem.endswith("module") else {}
    loaded, expected = cm.load(path, **module), json.loads(path.with_suffix(".json").read_text())
    assert list(loaded.to_dict()["effects"]) == list(expected)
    for key, figures in expected.items():
        assert loaded.to_dict()["effects"][key].items() >= figures.items()
    assert "total effect" in str(loaded).lower()
    asked_again = loaded.query()
    assert_agree(loaded, asked_again, [key for key in expected if key.partition("[")[0] in NATURAL])
    assert all(
        asked_again._answer.effects[text].key == effect.key for text, effect in loaded._answer.effects.items()
    )
    loaded.save(tmp_path / "again")
    assert cm.load(tmp_path / "again", **module).query().draws.equals(asked_again.draws)
    assert loaded.coefficients()["sd"].gt(0).all()
    assert loaded.report(tmp_path / "report", refit=False).exists()


def test_a_fit_with_mixed_noise_keeps_its_draws_and_is_refitted_by_filling():
    loaded = cm.load(FIXTURES / "version-2-mixed-noise.safetensors")
    assert {"m.mixture", "z.coefficients"} <= loaded.parameters.keys()
    saved, again = loaded.draws.tnie, loaded.query().draws.tnie
    assert (again - saved).std() < 0.15 * saved.std()
    assert again.mean() == pytest.approx(saved.mean(), abs=0.1 * saved.std())
    effects = loaded.query(rho=[0.01], reliability=0.99, missing_shift={"m": [0.01]}).effects
    for key in ("tnie[rho=0.01]", "tnie[reliability=0.99]", "tnie[missing_shift=0.01]"):
        assert effects.loc[key, "mean"] == pytest.approx(saved.mean(), abs=2 * saved.std())


def test_a_fit_from_before_terms_were_averaged_keeps_its_posterior_for_the_four_way_split():
    loaded = cm.load(FIXTURES / "version-2-gaps-and-clusters.safetensors")
    asked = loaded.query(controlled={"m": 1, "k": "bus"})
    assert any(key.startswith("int_ref") for key in asked.effects.index)
    assert all(draws.equal(asked.parameters[site]) for site, draws in loaded.parameters.items())


def test_a_linear_fit_in_format_1_gives_its_saved_draws_again():
    loaded, key = cm.load(FIXTURES / "version-1-brackets.safetensors"), "tnie[s=b]]"
    assert loaded.query().draws[key].to_numpy() == pytest.approx(loaded.draws[key].to_numpy())


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-100], lambda b: b[:50], lambda b: b"", lambda b: b[:-3] + b"xyz"]
)
def test_a_damaged_file_is_named(result, tmp_path, damage):
    result.save(tmp_path / "fit")
    (tmp_path / "fit").write_bytes(damage((tmp_path / "fit").read_bytes()))
    with pytest.raises(cm.StorageError, match="truncated, damaged"):
        cm.load(tmp_path / "fit")


def test_a_newer_format_is_neither_read_nor_replaced(result, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT_VERSION", 99)
        result.save(tmp_path / "fit")
    with pytest.raises(cm.StorageError, match="version 99.*upgrade"):
        cm.load(tmp_path / "fit")
    with pytest.raises(cm.StorageError, match="not overwritten"):
        result.save(tmp_path / "fit")


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_earlier_result_whole(result, tmp_path, monkeypatch, failure):
    result.write(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    calls = iter([None, None, failure])

    def sync(descriptor):
        if error := next(calls):
            raise error

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises((cm.StorageError, KeyboardInterrupt)):
        result.query(level=0.5).write(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_out_replaces_its_own_files_and_nobody_else_s(result, tmp_path, capsys):
    linear(50).to_csv(tmp_path / "data.csv", index=False)
    command = ["run", str(tmp_path / "data.csv"), "-t", "x", "-m", "m", "-y", "y", "--out", str(tmp_path)]
    assert main(command) == 0
    assert main([*command, "--seed", "4"]) == 0
    assert cm.load(tmp_path).to_dict() == json.loads((tmp_path / "result.json").read_text())
    assert cm.load(tmp_path).to_dict()["inference"]["seed"] == 4
    (tmp_path / "effects.csv").write_text("my edits")
    assert main(command) == 2
    assert "effects.csv exists" in capsys.readouterr().err
    with pytest.raises(cm.StorageError, match="not overwritten"):
        result.save(tmp_path / "effects.csv")
    assert (tmp_path / "effects.csv").read_text() == "my edits"


def test_csv_text_is_never_a_formula():
    frame = pd.DataFrame({"=A1": ["=1+1", " @x", "a;-2+3", "plain"], "mean": [-1.5, 0, 0, 0]})
    rows = list(csv.reader(spreadsheet_csv(frame).decode("utf-8-sig").splitlines()))
    assert [row[0] for row in rows] == ["'=A1", "'=1+1", "' @x", "a;'-2+3", "plain"]
    assert rows[1][1] == "-1.5"
