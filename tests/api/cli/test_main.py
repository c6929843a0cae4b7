import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from chirho_mediation.api.cli.examples import example_configs
from chirho_mediation.api.cli.main import main
from tests.studies import flat, mediate, mixed

FLAGS = ["-t", "x", "-m", "m", "-y", "y"]


@pytest.fixture
def table(tmp_path):
    mixed(150).to_csv(tmp_path / "study.csv", index=False)
    return str(tmp_path / "study.csv")


def test_keywords_flags_and_config_agree(table, tmp_path, capsys):
    options = {"covariates": ["z", "g"], "average_over": "sample", "equations": {"y": {"link": "probit"}}}
    expected = mediate(table, **options, interaction=False).to_dict()
    more = ["--average-over", "sample", "--equations", "{y: {link: probit}}", "--interaction", "false"]
    assert main(["run", table, *FLAGS, "-c", "z", "-c", "g", *more, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == expected
    config = {"data": "study.csv", "treatment": "x", "mediators": ["m"], "outcome": "y", **options}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    assert main(["run", str(tmp_path / "config.yaml"), "--interaction=false", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == expected


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["-c", "zz"], "did you mean 'z'"),
        (["--draw", "5"], "did you mean '--draws'"),
        (["-t", "g"], "-t is given twice"),
        (["-c", "z", "g"], "Repeat a flag"),
        (["--equations", "{y: x, y: m}"], "duplicate key"),
    ],
)
def test_a_refusal_is_one_line_on_standard_error(table, capsys, extra, message):
    assert main(["run", table, *FLAGS, *extra, "--json"]) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert message in err
    assert err.count("\n") == 1


@pytest.mark.parametrize("name", example_configs())
def test_every_example_prints_a_summary(name, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["example", name, "--details"]) == 0
    out = flat(capsys.readouterr().out)
    assert "indirect effect" in out
    assert "passed its check" in out


def test_help_does_not_load_torch():
    command = [sys.executable, "-X", "importtime", "-m", "chirho_mediation", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--average-over" in done.stdout
    assert " torch" not in done.stderr


@pytest.mark.example
def test_the_wheel_runs_its_example_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", str(tmp_path)]
    subprocess.run(build, cwd=Path(__file__).parents[3], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    program = "import chirho_mediation.api.cli.main as c; print(c.__file__); c.main(['example', 'berkeley'])"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    out = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True)
    assert out.startswith(str(tmp_path / "site"))
    assert "total effect" in out


def test_a_closed_pipe_does_not_cost_the_fit(tmp_path, monkeypatch):
    def closed(*_):
        raise BrokenPipeError

    mixed(100).to_csv(tmp_path / "study.csv", index=False)
    monkeypatch.setattr("chirho_mediation.api.cli.main._show", closed)
    with pytest.raises(BrokenPipeError):
        main(
            [
                "run",
                str(tmp_path / "study.csv"),
                "-t",
                "x",
                "-m",
                "m",
                "-y",
                "y",
                "--out",
                str(tmp_path / "out"),
            ]
        )
    assert (tmp_path / "out" / "fit.safetensors").exists()


def test_a_total_effect_is_written_and_asked_again(table, tmp_path, capsys):
    out = str(tmp_path / "total")
    assert main(["effect", table, "-t", "x", "-y", "y", "--out", out, "--level", "0.8", "--json"]) == 0
    at_once = json.loads(capsys.readouterr().out)
    assert main(["effect", out, "--level", "0.9", "--out", out]) == 0
    assert "90% credible" in flat(capsys.readouterr().out)
    assert main(["effect", out, "--level", "0.8", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == at_once
