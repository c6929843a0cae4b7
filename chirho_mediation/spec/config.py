"""Options written as YAML."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from chirho_mediation.errors import OptionError


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        raise OptionError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from None


def read_config(path: Path) -> tuple[Path, dict[str, Any]]:
    """Return the table that a config names, found from the config's folder, and its options."""
    try:
        options = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise OptionError(f"cannot read the config {path}: {error.strerror}") from None
    if not isinstance(options, dict) or not isinstance(options.get("data"), str):
        raise OptionError(f"the config {path} must name its table, in a line such as 'data: study.csv'")
    return path.parent / Path(options.pop("data")).expanduser(), {str(k): v for k, v in options.items()}
