"""Holding the equations that only model gaps at their estimates, where they are large and the gaps are few.

With a share f of a column missing, the doubt about its equation adds about f squared of the variance of any effect. But
twenty such equations have hundreds of parameters, which would take nearly all of the time.
"""

import numpy as np
import torch

from chirho_mediation.inference.imputation import impute
from chirho_mediation.inference.mode import find_mode, start_of
from chirho_mediation.likelihood.factorise import factorise, on_complete_rows
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.node import Node, Pinned
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.randomness import Stream
from chirho_mediation.tables.column import Table

MAX_GAPS = 0.15  # of a column
MANY_PARAMETERS = 60
NEGLIGIBLE_GAPS = 0.02  # so few leave the complete rows all but unselected


def with_pinned_gap_equations(
    model: StructuralModel, data: Dataset, table: Table, seed: int
) -> tuple[StructuralModel, dict[str, torch.Tensor]]:
    """Also return their parameters, each [1, size].

    The complete rows are a selected few, so the gaps are filled once under their estimates, which are then made again.
    """
    before = list(model.nodes)[: list(model.nodes).index(model.generated[0])]
    nodes = [model.nodes[name] for name in before if name in data.gaps and data.gaps[name].mean() <= MAX_GAPS]
    if model.latent or sum(prior.size for node in nodes for prior in node.priors.values()) < MANY_PARAMETERS:
        return model, {}
    pinned = _pinned(model, nodes, data)
    if 1 - data.observed(before).mean() > NEGLIGIBLE_GAPS:
        targets, centre = factorise(model.with_nodes(*pinned), data, seed), dict[str, torch.Tensor]()
        for target in targets:
            own = target.constrain(start_of(target).mean[:, None])[0]
            target.likelihood.adapt(own)
            centre |= {site: x[0] for site, x in own.items()}
        values = {name: x.copy() for name, x in data.values.items() if name in before}
        for name, filled in impute(targets, centre, table, Stream.GAP_EQUATIONS.generator(seed)).items():
            if name in values:
                values[name][np.isnan(values[name])] = filled[0]
        pinned = _pinned(model, nodes, data.with_values(values))
    return model.with_nodes(*pinned), {site: x for node in pinned for site, x in node.values.items()}


def _pinned(model: StructuralModel, nodes: list[Node], data: Dataset) -> list[Pinned]:
    targets = (on_complete_rows(model, [node], data) for node in nodes)
    return [
        Pinned(node, target.constrain(find_mode(target).mean)[0])
        for node, target in zip(nodes, targets, strict=True)
    ]
