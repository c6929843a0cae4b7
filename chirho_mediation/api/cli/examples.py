"""The example analyses that ship with the package."""

from pathlib import Path

from chirho_mediation.errors import OptionError, suggestion

DEFAULT = "nhefs"


def example_configs() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[2]
    # A wheel carries configs/ and data/ under examples/. In a checkout they lie beside the package.
    home = package / "examples" if (package / "examples").is_dir() else package.parent
    return {path.stem: path for path in sorted((home / "configs").glob("*.yaml"))}


def example_config(name: str) -> Path:
    configs = example_configs()
    if name not in configs:
        raise OptionError(f"there is no example {name!r}; {suggestion(name, configs, 'examples')}")
    return configs[name]
