"""An effect's key: a value that programs can take apart, and that prints as `tnie[age=60][rho=0.2]`."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

Kind = Literal["readout", "horizon", "dose", "group", "comparison", "rho", "reliability", "missing_shift"]
SPLIT = ("te", "pnde", "tnie", "tnde", "pnie")
_AS_DISPARITY = {
    "te": "disparity",
    "pnde": "disparity_remaining",
    "tnie": "disparity_reduction",
    "proportion_mediated": "proportion_reduced",
}
TIPPING_POINTS = ("rho_at_zero", "r2_at_zero", "rho_at_interval", "tipping_point")


class Tag(NamedTuple):
    kind: Kind
    text: str


@dataclass(frozen=True)
class Key:
    name: str
    of: str = ""  # what completes the name, as the mediator does in via[m]
    interventional: bool = False
    excess: bool = False
    tags: tuple[Tag, ...] = ()
    disparity: bool = False  # it is computed as the effect `name` is, but prints under a disparity's name
    versus: str = ""  # in a difference between two mediators, the second

    def __str__(self) -> str:
        name = _AS_DISPARITY.get(self.name, self.name) if self.disparity else self.name
        if self.interventional:
            name = f"interventional_{name}"
        if self.excess:
            name = f"excess_{name}"
        if self.versus:
            name += f"[{self.of} vs {self.versus}]"
        elif self.of:
            name += f"[{self.of}]"
        return name + self.suffix

    @property
    def is_proportion(self) -> bool:
        return self.name in ("proportion_mediated", "proportion_explained")

    @property
    def is_route(self) -> bool:
        """Whether it is the effect through, or along, one mediator or block."""
        return self.name in ("via", "path") and not self.versus

    @property
    def suffix(self) -> str:
        return "".join(f"[{tag.text}]" for tag in self.tags)

    @property
    def in_split(self) -> bool:
        """Whether it is a total, direct or indirect effect."""
        return self.name in SPLIT and not self.excess and not self.of

    @property
    def is_sensitivity(self) -> bool:
        return self.name in TIPPING_POINTS or any(
            tag.kind in ("rho", "reliability", "missing_shift") for tag in self.tags
        )

    @property
    def is_missing_shift(self) -> bool:
        return self.name == "tipping_point" or self.tag("missing_shift") is not None

    def tag(self, kind: Kind) -> str | None:
        return next((tag.text for tag in self.tags if tag.kind == kind), None)

    def tagged(self, kind: Kind, text: str) -> "Key":
        return replace(self, tags=(*self.tags, Tag(kind, text))) if text else self

    def without(self, kind: Kind) -> "Key":
        return replace(self, tags=tuple(tag for tag in self.tags if tag.kind != kind))


def rho_tag(rho: float | Literal["prior"]) -> str:
    return f"rho={rho}" if isinstance(rho, str) else f"rho={rho + 0.0:g}"


def shift_tag(shift: float, column: str | None = None) -> str:
    """The column is named only if several are shifted."""
    tag = f"missing_shift={shift + 0.0:.10g}"
    return f"{tag} in {column}" if column else tag


def tipping_key(key: Key) -> Key:
    """Return the key of an effect's tipping point: the missing_shift at which its interval includes no effect."""
    return Key("tipping_point", str(replace(key, tags=())), tags=key.tags)


def comparison_tag(later: str, first: str) -> str:
    return f"{later} vs {first}"
