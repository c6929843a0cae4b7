"""Where each cluster effect lies, when there may be several grouping columns.

The grouping with most clusters is the inner one. Given the others' effects, its clusters are independent. The outer
effects fall into independent components: one for each outermost cluster if all are nested, and one in all if any cross.
Inner effects are [inner, ..., clusters], and outer ones [..., components, slots].
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from chirho_mediation.errors import DataError, listing
from chirho_mediation.model.cluster_effects import ClusterEffects
from chirho_mediation.model.node import Parameters
from chirho_mediation.study.clusters import is_nested

MAX_NESTED_SLOTS = 48
MAX_OUTER_EFFECTS = 1_000


class EffectLayout:
    """A row's effects are one vector of entries, the inner ones first."""

    def __init__(
        self, latents: Sequence[ClusterEffects], groupings: Mapping[str, np.ndarray], device: torch.device
    ) -> None:
        indexes = {name: groupings[name] for name in (latent.equation.grouping for latent in latents)}
        inner = max(indexes, key=lambda name: indexes[name].max())
        self.latents = sorted(latents, key=lambda latent: latent.equation.grouping != inner)
        self.outer = [latent for latent in self.latents if latent.equation.grouping != inner]
        ends = list(accumulate(latent.equation.effects for latent in self.latents))
        self.starts = {
            latent.equation.name: start for latent, start in zip(self.latents, [0, *ends], strict=False)
        }
        self.entries = ends[-1]
        self.inner = ends[len(latents) - len(self.outer) - 1]
        component = min(indexes.values(), key=np.max)
        nested = len(indexes) > 1 and all(is_nested(index, component) for index in indexes.values())
        if not nested or sum(self._slots(indexes, component)[1]) > MAX_NESTED_SLOTS:
            component = np.zeros_like(component)
        slots, self.widths = self._slots(indexes, component)
        self.slots = sum(self.widths)
        self.components = component.max() + 1
        self.clusters = indexes[inner].max() + 1
        if self.slots > MAX_OUTER_EFFECTS:
            raise DataError(
                f"the effects of {listing(set(indexes) - {inner})} are {self.slots:,} numbers that cross "
                f"those of {inner}, "
                f"past the limit of {MAX_OUTER_EFFECTS:,}; leave out some slopes or a grouping"
            )
        first_rows = {name: np.unique(index, return_index=True)[1] for name, index in indexes.items()}
        self.first_rows = {name: torch.as_tensor(rows, device=device) for name, rows in first_rows.items()}
        self.cluster = torch.as_tensor(indexes[inner], device=device)  # [rows]
        self.slot = torch.as_tensor(slots, device=device)  # [rows, outer entries]
        self.component = torch.as_tensor(component[first_rows[inner]], device=device)  # [clusters]

    def _slots(
        self, indexes: Mapping[str, np.ndarray], component: np.ndarray
    ) -> tuple[np.ndarray, list[int]]:
        """Return the slot of each row's outer entries, [rows, entries], and how many slots each node takes."""
        slots = [np.zeros((len(component), 0), dtype=int)]
        widths: list[int] = []
        for latent in self.outer:
            equation = latent.equation
            index = indexes[equation.grouping]
            first_key = component * (index.max() + 1)
            pairs, place = np.unique(first_key + index, return_inverse=True)
            rank = place - np.searchsorted(pairs, first_key)  # of each row's cluster, within its component
            slots.append(sum(widths) + rank[:, None] * equation.effects + np.arange(equation.effects))
            widths.append((rank.max() + 1) * equation.effects)
        return np.hstack(slots), widths

    def precisions(self, parameters: Parameters) -> tuple[Tensor, Tensor, Tensor]:
        """Return the prior's precision of one cluster, that of one component, and the log-volume of all the effects."""
        inner = []
        outer = []
        log_volume = next(iter(parameters.values())).new_zeros(())
        widths = dict(zip(self.outer, self.widths, strict=True))
        for latent in self.latents:
            scale = latent.scale(parameters)
            effects = latent.equation.effects
            inverse = torch.linalg.solve_triangular(scale, scale.new_ones(effects).diag(), upper=False)
            precision = inverse.mT @ inverse
            copies = self.clusters
            if latent in widths:
                eye = scale.new_ones(widths[latent] // effects).diag()
                copies = self.components * widths[latent] // effects
                outer.append(torch.kron(eye[None], precision))
            else:
                inner.append(precision)
            log_volume = log_volume + float(copies) * scale.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return _block_diagonal(inner), _block_diagonal(outer or [inner[0][:, :0, :0]]), log_volume

    def by_row(self, inner: Tensor, outer: Tensor, rows: Tensor) -> Tensor:
        """Return [entries, ..., rows]. The inner effects may have one more leading axis than the outer ones."""
        cluster = self.cluster[rows]
        of_rows = inner.index_select(-1, cluster)
        if not self.slots:
            return of_rows
        places = self.component[cluster] * self.slots + self.slot[rows].T
        shared = outer.flatten(-2)[..., places].movedim(-2, 0)
        shared = shared if shared.dim() == of_rows.dim() else shared[:, None]
        return torch.cat([of_rows, shared.expand(-1, *of_rows.shape[1:])])

    def by_node(self, effects: Tensor) -> dict[str, Tensor]:
        """Split [entries, ..., rows] into each node's [..., rows, effects]."""
        parts = effects.tensor_split(list(self.starts.values())[1:])
        return {name: part.movedim(0, -1) for name, part in zip(self.starts, parts, strict=True)}

    def standardised(self, inner: Tensor, outer: Tensor, parameters: Parameters) -> dict[str, Tensor]:
        """Return the noise that gives each node these effects, [particles, clusters, effects]."""
        noise = {}
        for latent in self.latents:
            effects = self.by_node(self.by_row(inner, outer, self.first_rows[latent.equation.grouping]))
            name = latent.equation.name
            scale = latent.scale(parameters)
            noise[name] = torch.linalg.solve_triangular(scale, effects[name].mT, upper=False).mT
        return noise


def _block_diagonal(blocks: list[Tensor]) -> Tensor:
    size = sum(block.shape[-1] for block in blocks)
    ends = accumulate(block.shape[-1] for block in blocks)
    rows = [pad(block, (end - block.shape[-1], size - end)) for block, end in zip(blocks, ends, strict=True)]
    return torch.cat(rows, -2) if len(rows) > 1 else blocks[0]
