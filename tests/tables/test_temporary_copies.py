"""Windows cannot remove a file that is open, and that error would hide the one about the table."""

import gzip
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from chirho_mediation.errors import DataError
from chirho_mediation.tables.read import read_table


@pytest.mark.parametrize("name", ["a.csv.gz", "utf16.csv"])
@pytest.mark.parametrize(
    ("row", "message"), [("1,2,3", "ragged: line 52"), ('"1,2\n3,4\n5,6', "line 52 cannot")]
)
def test_a_copy_is_closed_before_it_is_removed(tmp_path, monkeypatch, name, row, message):
    text = "x,y\n" + "1,2\n" * 50 + row + "\n" + "3,4\n" * 50
    content = gzip.compress(text.encode()) if name.endswith(".gz") else text.encode("utf-16")
    (tmp_path / name).write_bytes(content)
    streams = []
    still_open = []
    real_open = Path.open
    real_cleanup = TemporaryDirectory.cleanup

    def tracked_open(path, *arguments, **options):
        streams.append(real_open(path, *arguments, **options))
        return streams[-1]

    def cleanup(folder):
        still_open.append([stream.name for stream in streams if not stream.closed])
        real_cleanup(folder)

    monkeypatch.setattr(Path, "open", tracked_open)
    monkeypatch.setattr(TemporaryDirectory, "cleanup", cleanup)
    with pytest.raises(DataError, match=message):
        read_table(tmp_path / name, ["x", "y"])
    assert still_open == [[]]
