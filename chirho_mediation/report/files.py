"""Writing files so that a failure leaves the earlier ones whole, and nobody else's is overwritten."""

import json
import os
import re
import secrets
from collections.abc import Collection, Mapping
from functools import partial
from hashlib import file_digest, sha256
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from chirho_mediation.errors import StorageError

MANIFEST = ".chirho-mediation.json"
FIT_FILE = "fit.safetensors"
RESULT_FILES = (FIT_FILE, "summary.txt", "details.txt", "result.json", "effects.csv", "draws.csv")
_REPORT_FILE = re.compile(
    r"(report|supplement|checklist)\.(html|docx)|config\.yaml|(figures|tables)/\w+\.\w+"
)


def write_atomically(
    files: Mapping[Path, bytes], private: Collection[Path] = (), outdated: Collection[Path] = ()
) -> None:
    """Write every file in full under another name. Only then remove the `outdated`, and move them in, in order."""
    drafts = {path: path.with_name(f".{secrets.token_hex(8)}.partial") for path in files}
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            mode = _permissions(path, is_private=path in private)
            with open(drafts[path], "xb", opener=partial(os.open, mode=mode)) as stream:
                if path.exists():
                    drafts[path].chmod(mode)  # as it was, whatever the umask
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
        for path in outdated:
            path.unlink(missing_ok=True)
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for draft in drafts.values():
            if os.path.lexists(draft):
                draft.unlink()


def _permissions(path: Path, is_private: bool) -> int:
    """A private file is its owner's alone. Any other keeps the permissions that it has, or gets the usual ones."""
    if is_private:
        return 0o600
    if path.exists():
        return path.stat().st_mode & 0o777
    return 0o666


class _Manifest(NamedTuple):
    written: dict[str, list[str]]  # the hashes that each of our files may have
    analysis: str | None


def write_folder(folder: Path, files: Mapping[str, bytes], analysis: str | None = None) -> None:
    """Write files into a folder, and record their hashes there, so that they can be told from a user's.

    `analysis` identifies the fit that they describe. Old and new files never stand together, wherever the writing
    is stopped: the first file replaces its old version in one move, and by then all the other old files have been
    removed, along with what is left of an earlier report.
    """
    stale = check_folder(folder, files, analysis)
    hashes, earlier_analysis = _read_manifest(folder)
    present = {name: _digest(folder / name) for name in files if (folder / name).exists()}
    for name, content in files.items():
        hashes[name] = [sha256(content).hexdigest()]
        if name in present:  # the old hash stays, in case we are stopped before the file moves
            hashes[name].append(present[name])
    manifest: dict[str, object] = {"analysis": analysis or earlier_analysis, "written": hashes}
    if FIT_FILE in present:
        manifest["replaced"] = {present[FIT_FILE]: earlier_analysis}
    contents = {folder / MANIFEST: json.dumps(manifest, indent=1).encode()}
    contents |= {folder / name: content for name, content in files.items()}
    after_first = list(files)[1:]
    outdated = [folder / name for name in (*stale, *after_first)]
    write_atomically(contents, private=[folder / FIT_FILE], outdated=outdated)


def check_folder(folder: Path, names: Collection[str], analysis: str | None = None) -> list[str]:
    """Return the files that writing these would make stale.

    Refuse if a file would go that we did not write, that was edited since, or that is another analysis's fit.
    """
    try:
        if folder.exists() and not folder.is_dir():
            raise StorageError(f"{folder} is a file; name a folder")
        hashes, earlier_analysis = _read_manifest(folder)
        is_report = any(map(_REPORT_FILE.fullmatch, names))
        if (
            is_report
            and analysis
            and earlier_analysis not in (None, analysis)
            and (folder / FIT_FILE).exists()
        ):
            raise StorageError(
                f"the folder {folder} holds the saved fit of another analysis; write this result there first, "
                "which replaces that one, or choose another folder"
            )
        replaces_report = is_report or (analysis is not None and analysis != earlier_analysis)
        stale = []
        if replaces_report:
            stale = [
                name
                for name in hashes
                if name not in names and _REPORT_FILE.fullmatch(name) and (folder / name).exists()
            ]
        for name in (*names, *stale):
            path = folder / name
            if os.path.lexists(path) and (not path.is_file() or _digest(path) not in hashes.get(name, ())):
                raise StorageError(
                    f"{path} exists, and is not as chirho-mediation wrote it, so it is not overwritten; "
                    "move it, or choose another folder"
                )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StorageError(f"cannot use the folder {folder} ({error}); choose another") from None
    return stale


def holds_result_files(folder: Path) -> bool:
    """Whether we wrote a summary or tables there, which describe the fit beside them."""
    check_folder(folder, [])
    return any(
        name != FIT_FILE and (folder / name).exists()
        for name in _read_manifest(folder).written.keys() & RESULT_FILES
    )


def _read_manifest(folder: Path) -> _Manifest:
    path = folder / MANIFEST
    content = json.loads(path.read_bytes()) if path.exists() else {"written": {}}
    analysis = content.get("analysis")
    if "replaced" in content and (folder / FIT_FILE).is_file():
        # A write that was stopped before its fit moved in has left the earlier analysis here.
        analysis = dict(content["replaced"]).get(_digest(folder / FIT_FILE), analysis)
    return _Manifest(dict(content["written"]), analysis)


def _digest(path: Path) -> str:
    with path.open("rb") as stream:
        return file_digest(stream, "sha256").hexdigest()


def spreadsheet_csv(frame: pd.DataFrame) -> bytes:
    """Return CSV in which no text can be taken for a formula, with the mark that tells Excel it is UTF-8."""

    def inert(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        # A spreadsheet that splits on semicolons or tabs starts a new cell after one, quoted or not.
        return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])", r"\1'", cell)

    return frame.map(inert).rename(columns=inert).to_csv(index=False, lineterminator="\n").encode("utf-8-sig")
