"""Wherever writing is stopped, the files that are left describe one analysis."""

import shutil
from itertools import count
from pathlib import Path

import pytest

import chirho_mediation as cm
from chirho_mediation.report.files import FIT_FILE, MANIFEST, RESULT_FILES, check_folder, write_folder
from tests.studies import linear, mediate

REPORT = ("figures/diagram.svg", "tables/main.csv", "config.yaml", "report.html")


def write(folder, names, analysis):
    write_folder(folder, dict.fromkeys(names, analysis.encode()), analysis)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
    return {path.relative_to(folder).as_posix(): path.read_bytes().decode() for path in files}


def stopped(action, step, monkeypatch):
    """Run `action` with Ctrl-C at one of its moves or removals. Return whether it got that far."""
    steps = count()

    def interrupting(real):
        def call(*arguments, **options):
            if next(steps) == step:
                raise KeyboardInterrupt
            return real(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupting(Path.replace))
        patch.setattr(Path, "unlink", interrupting(Path.unlink))
        try:
            action()
        except KeyboardInterrupt:
            return True
    return False


def test_a_stopped_write_leaves_one_fit_and_only_its_own_files(tmp_path, monkeypatch):
    survivors = set()
    for step in count():
        folder = tmp_path / str(step)
        write(folder, RESULT_FILES, "old")
        write(folder, REPORT, "old")
        if not stopped(lambda folder=folder: write(folder, RESULT_FILES, "new"), step, monkeypatch):
            break
        left = contents(folder)
        survivor = left[FIT_FILE]
        survivors.add(survivor)
        assert set(left.values()) == {survivor}
        with pytest.raises(cm.StorageError, match="another analysis"):
            check_folder(folder, REPORT, "new" if survivor == "old" else "old")
        write(folder, REPORT, survivor)
        write(folder, RESULT_FILES, "third")
        assert contents(folder) == dict.fromkeys(RESULT_FILES, "third")
    assert survivors == {"old", "new"}


def test_a_stopped_report_leaves_no_part_of_the_earlier_one_beside_its_own(tmp_path, monkeypatch):
    for step in count():
        folder = tmp_path / str(step)
        write(folder, (*REPORT, "figures/overlap.svg"), "old")
        if not stopped(lambda folder=folder: write(folder, REPORT, "new"), step, monkeypatch):
            break
        assert len(set(contents(folder).values())) == 1
        write(folder, REPORT, "new")
        assert contents(folder) == dict.fromkeys(REPORT, "new")
    assert step > len(REPORT)


def test_a_summary_always_describes_the_fit_beside_it(tmp_path, monkeypatch):
    first = mediate(linear(60), draws=50)
    first.write(tmp_path / "first")
    second = first.query(level=0.5)
    for step in count():
        folder = shutil.copytree(tmp_path / "first", tmp_path / str(step))
        was_stopped = stopped(lambda folder=folder: second.write(folder), step, monkeypatch)
        saved = cm.load(folder)
        for summary in folder.glob("summary.txt"):
            assert summary.read_text(encoding="utf-8") == f"{saved}\n"
        if not was_stopped:
            break
    assert str(saved) == str(second)
