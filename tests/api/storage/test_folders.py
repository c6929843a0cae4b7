"""A folder holds one analysis, and a saved fit is its owner's alone."""

import json
import os
from dataclasses import replace

import pytest

import chirho_mediation as cm
from chirho_mediation.api.cli.main import main
from chirho_mediation.report.files import MANIFEST
from tests.studies import linear, mediate, mixed


@pytest.fixture(scope="module")
def first():
    return mediate(mixed(120), covariates=["z"], draws=50)


@pytest.fixture(scope="module")
def second():
    return mediate(linear(60), draws=50)


def test_a_second_report_takes_the_first_one_s_place(first, second, tmp_path):
    first.report(tmp_path, refit=False)
    overlap = tmp_path / "figures/overlap.svg"
    original, _ = overlap.read_bytes(), (tmp_path / "figures/mine.svg").write_text("my own")
    overlap.write_text("edited")
    with pytest.raises(cm.StorageError, match="overlap.svg exists"):
        second.report(tmp_path, refit=False)
    overlap.write_bytes(original)
    second.report(tmp_path, refit=False)
    assert [path.name for path in tmp_path.glob("figures/[om]*")] == ["mine.svg"]


def test_a_report_and_a_fit_share_a_folder_only_if_they_agree(first, second, tmp_path):
    first.write(tmp_path)
    page = cm.load(tmp_path).report(tmp_path, refit=False)
    first.write(tmp_path)
    assert page.exists()
    with pytest.raises(cm.StorageError, match="another analysis"):
        second.report(tmp_path, refit=False)
    second.write(tmp_path)
    assert not page.exists()
    assert not list(tmp_path.glob("tables/*"))


@pytest.mark.parametrize("name", ["", "fit.safetensors"])
def test_saving_into_a_folder_of_results_renews_them(first, second, tmp_path, name):
    first.write(tmp_path)
    second.save(tmp_path / name)
    assert (tmp_path / "summary.txt").read_text() == f"{cm.load(tmp_path)}\n" == f"{second}\n"


def test_a_manifest_cannot_have_other_files_removed(first, second, tmp_path):
    first.write(tmp_path / "out")
    manifest = json.loads((tmp_path / "out" / MANIFEST).read_text())
    (tmp_path / "copy.txt").write_bytes((tmp_path / "out/summary.txt").read_bytes())
    manifest["written"]["../copy.txt"] = manifest["written"]["summary.txt"]
    (tmp_path / "out" / MANIFEST).write_text(json.dumps(manifest))
    second.write(tmp_path / "out")
    assert (tmp_path / "copy.txt").exists()


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_saved_fit_is_private(second, tmp_path, capsys):
    second.save(tmp_path / "fit")
    (tmp_path / "fit").chmod(0o644)
    second.save(tmp_path / "fit")
    assert main(["example", "berkeley", "--draws", "20", "--out", str(tmp_path)]) == 0
    assert "holds every row" in capsys.readouterr().err
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("fit", "fit.safetensors")] == [0o600] * 2


def test_a_fit_from_a_gpu_works_without_one(second, tmp_path):
    replace(second, _options=second._options.changed(device="cuda:7")).save(tmp_path / "fit")
    loaded = cm.load(tmp_path / "fit")
    assert cm.power(loaded, rows=[40], studies=2).power.max() == 1
    assert "cuda" not in loaded.report(tmp_path).with_name("config.yaml").read_text()


def test_csv_on_standard_output_leaves_line_ends_to_the_stream(tmp_path, capsys, monkeypatch):
    linear(60).to_csv(tmp_path / "a.csv", index=False)
    monkeypatch.setattr(os, "linesep", "\r\n")
    assert (
        main(["batch", str(tmp_path / "a.csv"), "-t", "x", "-m", "m", "-y", "y", "--vary", "{seed: [1]}"])
        == 0
    )
    assert "\r" not in capsys.readouterr().out
