"""One file that holds a tree of values: safetensors for the arrays, with JSON in its header. Never pickle."""

import json
from collections.abc import Mapping
from hashlib import sha256
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from chirho_mediation.errors import StorageError

FORMAT = "chirho-mediation fit"
FORMAT_VERSION = 3


def pack(tree: Any) -> bytes:
    arrays: dict[str, np.ndarray] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays[str(len(arrays))] = np.ascontiguousarray(value)
            return {"$array": len(arrays) - 1}
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, float) and not isfinite(value):  # JSON has no such numbers
            return {"$float": str(value)}
        return value.item() if isinstance(value, np.generic) else value

    content = json.dumps(plain(tree), allow_nan=False)
    header = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "content": content}
    return save(arrays, header | {"sha256": _checksum(content, list(arrays.values()))})


def unpack(path: Path) -> tuple[int, Any]:
    """Return the format version and the tree, with tuples for its sequences."""
    damaged = f"{path} is truncated, damaged, or not a saved fit"
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            if header.get("format") != FORMAT:
                raise StorageError(f"{path} is not a saved fit")
            if int(header["format_version"]) > FORMAT_VERSION:
                raise StorageError(
                    f"{path} has format version {header['format_version']}, which is newer than this release "
                    f"reads ({FORMAT_VERSION}); upgrade chirho-mediation"
                )
            arrays = [file.get_tensor(str(number)).copy() for number in range(len(file.keys()))]
            content = header["content"]
            checksum = header["sha256"]
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error}") from None
    except (SafetensorError, KeyError, ValueError):
        raise StorageError(damaged) from None
    if _checksum(content, arrays) != checksum:
        raise StorageError(damaged)

    def restored(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(restored, value))
        if not isinstance(value, dict):
            return value
        if list(value) == ["$array"]:
            return arrays[value["$array"]]
        if list(value) == ["$float"]:
            return float(value["$float"])
        return {key: restored(item) for key, item in value.items()}

    return int(header["format_version"]), restored(json.loads(content))


def is_archive(path: Path) -> bool:
    """Whether the file is one of ours, in a version that we may replace."""
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
        return header.get("format") == FORMAT and int(header["format_version"]) <= FORMAT_VERSION
    except (OSError, SafetensorError, KeyError, ValueError):
        return False


def _checksum(content: str, arrays: list[np.ndarray]) -> str:
    digest = sha256(content.encode())
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()
