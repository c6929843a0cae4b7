"""The rows with gaps in the variables of a user's module, as parts of a joint likelihood under missing at random."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.inference.likelihood.by_row import RowLikelihood
from chirho_mediation.inference.likelihood.completions import (
    COUNTS,
    LACKED,
    Completed,
    Completer,
    MixedCompleter,
)
from chirho_mediation.model.dataset import Dataset, Observed, Patterns
from chirho_mediation.model.node import Node, Parameters
from chirho_mediation.tables.patterns import equal_rows

KEPT = 12  # completions of a row with one gap to draw
FEW_PATTERNS = 8  # past so many patterns of gaps, the rare ones go together
RARE = 16  # a pattern is rare if it has fewer rows than this for each pattern past those few
MIN_ESS = 4  # effective completions of a row


def latent_rows(nodes: Sequence[Node], data: Dataset) -> dict[str, np.ndarray]:
    """Mark where each variable must be integrated out. A gap with nothing observed below it integrates to 1."""
    needed = {node.equation.name: data.observed(node.equation.responses) for node in nodes}
    for node in reversed(nodes):
        for parent in needed.keys() & set(node.equation.parents):
            needed[parent] = needed[parent] | needed[node.equation.name]
    latent = {name: rows & data.gaps[name] for name, rows in needed.items()}
    return {name: rows for name, rows in latent.items() if rows.any()}


@dataclass(frozen=True, eq=False)
class _Group:
    completer: Completer
    rows: Patterns
    is_mixed: bool = False


class IncompleteRows:
    """`nodes` are in causal order, and hold every one that reads or gives a variable in `latent`."""

    def __init__(
        self, nodes: Sequence[Node], latent: Mapping[str, np.ndarray], data: Dataset, seed: int
    ) -> None:
        self.nodes = nodes
        self.data = data
        self.like = torch.zeros((), dtype=torch.float64, device=data.device)
        self.names = list(dict.fromkeys(name for node in nodes for name in node.equation.columns))
        incomplete = np.flatnonzero(np.any(list(latent.values()), axis=0))
        counted = {n: data.observed(n.equation.responses) | latent.get(n.equation.name, False) for n in nodes}
        keys = (marks[incomplete] for marks in (*latent.values(), *counted.values()))
        example, pattern = equal_rows(keys, len(incomplete))
        self.latent = latent
        self.groups = []
        rare = []
        # For each node, the rows in which it reads or gives a gap.
        self.involves = {
            n: counted[n] & np.any([latent[name] for name in n.equation.columns if name in latent], axis=0)
            for n in nodes
        }
        for number, row in enumerate(incomplete[example]):
            absent = [name for name in latent if latent[name][row]]
            completer = Completer([n for n in nodes if self.involves[n][row]], absent, KEPT, seed + number)
            members = incomplete[pattern == number]
            if completer.noises and len(members) < RARE * min(len(example) - FEW_PATTERNS, FEW_PATTERNS):
                rare.append(members)
                continue
            # Rows that shared drawn completions would share their errors too.
            alike = None if completer.noises else self.names
            self.groups.append(_Group(completer, data.patterns(alike, members, data.sampling)))
        if rare:
            rows = np.sort(np.concatenate(rare))
            involved = [node for node in nodes if self.involves[node][rows].any()]
            absent = [name for name in latent if latent[name][rows].any()]
            needs = [
                n.equation.noises * latent[n.equation.name][rows]
                for n in involved
                if n.equation.name in absent
            ]
            mixed = MixedCompleter(involved, absent, KEPT, seed, int(np.sum(needs, 0).max()))
            self.groups.append(_Group(mixed, data.patterns(None, rows, data.sampling), is_mixed=True))
        self.is_exact = not any(group.completer.noises for group in self.groups)
        self.low_ess_rows = 0  # those for which hardly any completion fits

    def complete(self, parameters: Parameters) -> tuple[list[RowLikelihood], dict[str, Tensor]]:
        """Return the rows' likelihoods, and what would make their gradient that of all the completions drawn."""
        by_size: dict[tuple[int, bool], list[tuple[_Group, Completed]]] = defaultdict(list)
        correction = {site: torch.zeros_like(x) for site, x in parameters.items()}
        effective = [self.like.new_full((1,), torch.inf)]
        for group in self.groups:
            completer = group.completer
            rows = group.rows
            parts = [completer.enumerated(self.like, len(rows))]
            if completer.noises:
                known = self.data.columns((n for n in self.names if n not in completer.latent), rows.example)
                given = self._marked(rows.example) if group.is_mixed else known
                parts = list(completer.drawn(parameters, given, self.like.new_tensor(rows.counts)))
            for part in parts:
                by_size[completer.kept, bool(completer.noises)].append((group, part))
                effective.append(part.effective)
                correction |= {site: correction[site] + gradient for site, gradient in part.gradient.items()}
        self.low_ess_rows = int((torch.cat(effective) < MIN_ESS).sum())
        merged = {key: self._merge(parts) for key, parts in by_size.items()}
        for (_, is_drawn), kept in merged.items():
            if not is_drawn:
                continue
            with torch.enable_grad():
                leaves = {site: x.clone().requires_grad_() for site, x in parameters.items()}
                total = kept.by_row(leaves, slice(0, len(kept.patterns)), {})[0] @ kept.counts
                gradients = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
            correction = {site: correction[site] - x for site, x in zip(leaves, gradients, strict=True)}
        return list(merged.values()), correction

    def _marked(self, rows: np.ndarray) -> dict[str, Tensor]:
        marks = {LACKED + name: x for name, x in self.latent.items()}
        marks |= {COUNTS + node.equation.name: x for node, x in self.involves.items()}
        values = {name: self._finite(name, x) for name, x in self.data.columns(self.names, rows).items()}
        return values | {name: torch.as_tensor(x[rows], device=self.like.device) for name, x in marks.items()}

    def _finite(self, name: str, values: Tensor) -> Tensor:
        """What is missing and is not filled is masked, but must be finite."""
        first_observed = self.data.values[name][np.argmin(self.data.gaps[name])]
        return values.nan_to_num(np.nan_to_num(first_observed, nan=1.0))

    def _merge(self, parts: list[tuple[_Group, Completed]]) -> RowLikelihood:
        """Make one likelihood of groups with as many completions a row, since each one costs a round of calls."""
        rows = _joined([(group.rows, part.rows) for group, part in parts])
        log_weights = torch.cat([part.log_weights for _, part in parts])
        filled = {}
        values = {}
        for name, observed in self.data.columns(self.names, rows.example).items():
            values[name] = observed[:, None].expand(log_weights.shape)
            if any(name in part.values for _, part in parts):
                blocks = [p.values.get(name, torch.full_like(p.log_weights, torch.nan)) for _, p in parts]
                lacked = torch.as_tensor(self.latent[name][rows.example, None], device=self.like.device)
                filled[name] = torch.cat(blocks).where(lacked, torch.nan)
                values[name] = values[name].where(filled[name].isnan(), filled[name])
            values[name] = self._finite(name, values[name]).flatten()
        applies = {node: self.involves[node][rows.example] for node in self.nodes}
        masks = {
            n.equation.name: torch.as_tensor(x, device=self.like.device)
            for n, x in applies.items()
            if not x.all()
        }
        nodes = [node for node in self.nodes if applies[node].any()]
        return RowLikelihood(nodes, rows, Observed(values), masks, log_weights, filled)


def _joined(parts: list[tuple[Patterns, np.ndarray]]) -> Patterns:
    """Join some patterns of several `Patterns`."""
    members = []
    pattern = []
    start = 0
    for rows, chosen in parts:
        renumbered = np.full(len(rows), -1)
        renumbered[chosen] = start + np.arange(len(chosen))
        inside = renumbered[rows.pattern] >= 0
        members.append(rows.members[inside])
        pattern.append(renumbered[rows.pattern[inside]])
        start += len(chosen)
    example = np.concatenate([rows.example[chosen] for rows, chosen in parts])
    counts = np.concatenate([rows.counts[chosen] for rows, chosen in parts])
    return Patterns(np.concatenate(members), np.concatenate(pattern), example, counts)
