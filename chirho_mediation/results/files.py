"""Writing files so that a failure leaves the earlier ones whole, and nobody else's is overwritten."""

import json
import os
import re
import secrets
from collections.abc import Iterable, Mapping
from hashlib import file_digest, sha256
from pathlib import Path

import pandas as pd

from chirho_mediation.errors import StorageError

MANIFEST = ".chirho-mediation.json"
FIT_FILE = "fit.safetensors"
RESULT_FILES = (FIT_FILE, "summary.txt", "result.json", "effects.csv", "draws.csv")


def write_atomically(files: Mapping[Path, bytes]) -> None:
    """Write every file in full under another name, and only then move them into place, in order."""
    drafts = {path: path.with_name(f".{secrets.token_hex(8)}.partial") for path in files}
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with drafts[path].open("xb") as stream:
                if path.exists():
                    drafts[path].chmod(path.stat().st_mode)  # what was private stays private
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for draft in drafts.values():
            if os.path.lexists(draft):
                draft.unlink()


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write files into a folder, and record their hashes there, so that they can be told from a user's."""
    known = check_folder(folder, files)
    for name, content in files.items():  # the old hash stays, in case we are stopped before the file moves
        known[name] = [
            sha256(content).hexdigest(),
            *([_digest(folder / name)] if (folder / name).exists() else []),
        ]
    manifest = json.dumps({"written": known}, indent=1).encode()
    write_atomically(
        {folder / MANIFEST: manifest} | {folder / name: content for name, content in files.items()}
    )


def check_folder(folder: Path, names: Iterable[str]) -> dict[str, list[str]]:
    """Refuse if writing these names would replace a file that we did not write, or that was edited since."""
    try:
        if folder.exists() and not folder.is_dir():
            raise StorageError(f"{folder} is a file; name a folder")
        manifest = folder / MANIFEST
        known = dict(json.loads(manifest.read_bytes())["written"]) if manifest.exists() else {}
        for name in names:
            path = folder / name
            if os.path.lexists(path) and (not path.is_file() or _digest(path) not in known.get(name, ())):
                raise StorageError(
                    f"{path} exists, and is not as chirho-mediation wrote it, so it is not overwritten; "
                    "move it, or choose another folder"
                )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StorageError(f"cannot use the folder {folder} ({error}); choose another") from None
    return known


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

    return frame.map(inert).rename(columns=inert).to_csv(index=False).encode("utf-8-sig")
