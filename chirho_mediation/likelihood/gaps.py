"""The rows with gaps, as pieces of a joint likelihood under missing at random."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.likelihood.base import Thetas
from chirho_mediation.likelihood.completions import Completed, Completer
from chirho_mediation.likelihood.piece import Piece, Term
from chirho_mediation.model.mechanism import Mechanism
from chirho_mediation.model.rows import Rows, rows_of
from chirho_mediation.spec.sampling import Sampling
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.patterns import equal_rows

KEPT = 12  # completions of a row with one gap to draw


def latent_rows(mechanisms: Sequence[Mechanism], table: Table) -> dict[str, np.ndarray]:
    """Mark where each variable must be integrated out. A gap with nothing observed below it integrates to 1."""
    needed = {mechanism.form.column: table.observed(mechanism.form.responses) for mechanism in mechanisms}
    for mechanism in reversed(mechanisms):
        for parent in needed.keys() & set(mechanism.form.parents):
            needed[parent] = needed[parent] | needed[mechanism.form.column]
    latent = {name: rows & table[name].gaps for name, rows in needed.items()}
    return {name: rows for name, rows in latent.items() if rows.any()}


@dataclass(frozen=True, eq=False)
class _Group:
    completer: Completer
    rows: Rows


class Gaps:
    """`mechanisms` are in causal order, and hold every equation that reads or gives a variable in `latent`."""

    def __init__(
        self,
        mechanisms: Sequence[Mechanism],
        latent: Mapping[str, np.ndarray],
        table: Table,
        sampling: Sampling,
        seed: int,
    ) -> None:
        self.mechanisms, self.table, self.like = mechanisms, table, mechanisms[0].blind
        self.names = list(
            dict.fromkeys(name for m in mechanisms for name in (*m.form.responses, *m.form.parents))
        )
        incomplete = np.flatnonzero(np.any(list(latent.values()), axis=0))
        counted = {m: table.observed(m.form.responses) | latent.get(m.form.column, False) for m in mechanisms}
        keys = (marks[incomplete] for marks in (*latent.values(), *counted.values()))
        example, pattern = equal_rows(keys, len(incomplete))
        # With cluster effects, the completions must also cover the doubt about those.
        kept = KEPT * (2 if any(m.form.cluster_effects for m in mechanisms) else 1)
        self.groups = []
        for number, row in enumerate(incomplete[example]):
            absent = [name for name in latent if latent[name][row]]
            involved = [
                m for m in mechanisms if counted[m][row] and {m.form.column, *m.form.parents} & set(absent)
            ]
            completer = Completer(involved, absent, kept, seed + number)
            # Rows that shared drawn completions would share their errors too.
            alike = None if completer.noises else self.names
            self.groups.append(
                _Group(completer, rows_of(table, alike, incomplete[pattern == number], sampling))
            )
        self.is_exact = not any(group.completer.noises for group in self.groups)
        self.starved = 0  # rows for which hardly any completion fits

    def complete(
        self, thetas: Thetas, cluster: Mapping[str, Tensor]
    ) -> tuple[list[Piece], dict[str, Tensor]]:
        """Return the pieces, and what their gradient lacks of the one from all the completions drawn."""
        by_size: dict[tuple[int, bool], list[tuple[_Group, Completed]]] = defaultdict(list)
        lacking = {site: torch.zeros_like(theta) for site, theta in thetas.items()}
        effective = [self.like.new_full((1,), torch.inf)]
        for group in self.groups:
            completer, rows = group.completer, group.rows
            parts = [completer.enumerated(self.like, len(rows))]
            if completer.noises:
                known = rows.values(
                    self.table, (n for n in self.names if n not in completer.latent), self.like.device
                )
                effects = {name: modes[rows.cluster] for name, modes in cluster.items()}
                parts = list(completer.drawn(thetas, known, self.like.new_tensor(rows.counts), effects))
            for part in parts:
                by_size[completer.kept, bool(completer.noises)].append((group, part))
                effective.append(part.effective)
                lacking |= {site: lacking[site] + gradient for site, gradient in part.gradient.items()}
        self.starved = int((torch.cat(effective) < 4).sum())
        pieces = {key: self._merge(parts) for key, parts in by_size.items()}
        for piece in (piece for (_, drawn), piece in pieces.items() if drawn):
            with torch.enable_grad():
                leaves = {site: theta.clone().requires_grad_() for site, theta in thetas.items()}
                total = piece.by_row(leaves, slice(0, len(piece.rows)), self.effects(leaves, piece, cluster))
                gradients = torch.autograd.grad(
                    total[0] @ piece.counts, list(leaves.values()), materialize_grads=True
                )
            lacking = {
                site: lacking[site] - gradient for site, gradient in zip(leaves, gradients, strict=True)
            }
        return list(pieces.values()), lacking

    def effects(self, thetas: Thetas, piece: Piece, cluster: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Scale standardised cluster effects, [clusters, effects], to those of a piece's rows."""
        return {
            m.form.column: cluster[m.form.column][piece.rows.cluster] @ m.cluster_scale(thetas[m.site]).mT
            for m in self.mechanisms
            if m.form.column in cluster
        }

    def _merge(self, parts: list[tuple[_Group, Completed]]) -> Piece:
        """Make one piece of groups with as many completions a row, since each piece costs a round of calls."""
        rows, order = _joined([(group.rows, part.rows) for group, part in parts])
        index = torch.as_tensor(order, device=self.like.device)
        log_weights = torch.cat([part.log_weights for _, part in parts])[index]
        filled, values = {}, {}
        for name, observed in rows.values(self.table, self.names, self.like.device).items():
            values[name] = observed[:, None].expand(log_weights.shape)
            if any(name in part.values for _, part in parts):
                blocks = [p.values.get(name, torch.full_like(p.log_weights, torch.nan)) for _, p in parts]
                filled[name] = torch.cat(blocks)[index]
                values[name] = values[name].where(filled[name].isnan(), filled[name])
            column = self.table[name]  # what is still missing is masked, but must be finite
            values[name] = (
                values[name]
                .nan_to_num(np.nan_to_num(column.values[np.argmin(column.gaps)], nan=1.0))
                .flatten()
            )
        terms = []
        for mechanism in self.mechanisms:
            applies = np.concatenate(
                [np.full(len(p.rows), mechanism in g.completer.involved) for g, p in parts]
            )[order]
            if applies.any():
                mask = None if applies.all() else torch.as_tensor(applies, device=self.like.device)
                terms.append(Term(mechanism, mechanism.observe(values), mask))
        return Piece(terms, rows, log_weights, filled)


def _joined(parts: list[tuple[Rows, np.ndarray]]) -> tuple[Rows, np.ndarray]:
    """Join some patterns of several `Rows`. Also return the order that sorts them by cluster."""
    members, pattern, start = [], [], 0
    for rows, chosen in parts:
        renumbered = np.full(len(rows), -1)
        renumbered[chosen] = start + np.arange(len(chosen))
        inside = renumbered[rows.pattern] >= 0
        members.append(rows.members[inside])
        pattern.append(renumbered[rows.pattern[inside]])
        start += len(chosen)
    example = np.concatenate([rows.example[chosen] for rows, chosen in parts])
    counts = np.concatenate([rows.counts[chosen] for rows, chosen in parts])
    order, cluster = np.arange(start), None
    if clusters := [rows.cluster[chosen] for rows, chosen in parts if rows.cluster is not None]:
        order = np.argsort(np.concatenate(clusters), kind="stable")
        cluster = np.concatenate(clusters)[order]
    pattern_of = np.argsort(order)[np.concatenate(pattern)]
    return Rows(np.concatenate(members), pattern_of, example[order], counts[order], cluster), order
