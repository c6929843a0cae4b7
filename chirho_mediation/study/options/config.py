"""Options written as YAML."""

from collections.abc import Mapping
from io import StringIO
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent

from chirho_mediation.errors import OptionError
from chirho_mediation.study.checked import listed
from chirho_mediation.study.graph.dagitty import is_path
from chirho_mediation.study.options.options import FitOptions
from chirho_mediation.user_paths import user_path

# Far beyond any real config. They stop a file whose aliases would expand to fill the memory.
MAX_YAML_BYTES = 2**20
MAX_YAML_DEPTH = 20
MAX_YAML_VALUES = 200_000


def parse_yaml(text: str | bytes, origin: str) -> Any:
    if len(text) > MAX_YAML_BYTES:
        raise OptionError(f"{origin} is larger than the limit of {MAX_YAML_BYTES:,} bytes")
    try:
        _check_extent(text, origin)
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError, TypeError) as error:
        raise OptionError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from None


def _check_extent(text: str | bytes, origin: str) -> None:
    """Count the values that aliases would expand to, without building them."""
    values = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, AliasEvent):
            values += MAX_YAML_VALUES if event.anchor in dict(opened) else sizes.get(event.anchor, 1)
        elif isinstance(event, CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        values += 1
        if len(opened) > MAX_YAML_DEPTH:
            raise OptionError(f"{origin} nests deeper than the limit of {MAX_YAML_DEPTH}")
        if values > MAX_YAML_VALUES:
            raise OptionError(
                f"{origin} expands, with its aliases, past the limit of {MAX_YAML_VALUES:,} values"
            )


def read_config(path: Path) -> tuple[Path | None, dict[str, Any]]:
    """Return the table that a config names, found from the config's folder, and its options."""
    try:
        with path.open("rb") as stream:
            options = parse_yaml(stream.read(MAX_YAML_BYTES + 1), str(path))
    except OSError as error:
        raise OptionError(f"cannot read the config {path}: {error.strerror}") from None
    vary = options.get("vary") if isinstance(options, dict) else None
    files = vary.get("data") if isinstance(vary, dict) else None
    if not isinstance(options, dict) or not (files or isinstance(options.get("data"), str)):
        raise OptionError(f"the config {path} must name its table, in a line such as 'data: study.csv'")

    def beside_config(name: object) -> Path:
        return path.parent / user_path(str(name))

    if files:
        options["vary"]["data"] = list(map(beside_config, listed(files)))
    if isinstance(vary, dict) and "graph" in vary:
        vary["graph"] = [beside_config(graph) if is_path(graph) else graph for graph in listed(vary["graph"])]
    options |= {
        name: beside_config(options[name]) for name in ("data", "graph", "out") if is_path(options.get(name))
    }
    return options.pop("data", None), {str(name): value for name, value in options.items()}


def config_of(options: FitOptions, origin: str) -> str:
    """The YAML that repeats the analysis."""
    stream = StringIO()
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = None
    yaml.representer.sort_base_mapping_type_on_output = False
    given: Mapping[str, Any] = options.model_dump(mode="json", exclude_defaults=True, exclude={"device"})
    roles = {name: given[name] for name in ("treatment", "mediators", "outcome") if name in given}
    yaml.dump(
        {"data": origin or "your-table.csv", **roles, **given, "draws": options.draws, "seed": options.seed},
        stream,
    )
    return stream.getvalue()
