"""Latent variables, and the items that measure them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.equation import Equation, site_prefix
from chirho_mediation.model.families.family import FAMILIES, Family, Traits
from chirho_mediation.model.items import ItemPlan
from chirho_mediation.model.least_squares import pooled_least_squares, r_factors
from chirho_mediation.model.node import Conditional, Node, Parameters
from chirho_mediation.model.prior import Prior, scaled_priors
from chirho_mediation.model.regression import Regression
from chirho_mediation.model.stated_priors import with_stated
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.transforms import Values
from chirho_mediation.study.stated import Stated
from chirho_mediation.tables.column import Table

# The sds of priors. In an equation with a latent variable, the likelihood of a residual sd stays level towards 0, so
# its log needs a firmer prior than usual.
LATENT_LOG_SD_SPREAD = 1.0
LATENT_ARM_SPREAD = 0.5  # of each arm's log sd about the common one
LINE_SPREAD = 2.5  # of an item's intercept and loading: in the item's sds, for each sd of the latent variable
INITIAL_LINE_SCALE = 0.1  # the scale with which their fit starts, as a share of the prior's


@dataclass(frozen=True, kw_only=True)
class ItemEquation(Equation):
    of: str
    family_name: str
    link: str
    is_marker: bool  # its linear predictor is the latent variable itself, which so gets its scale
    centre: float  # of the latent variable
    sd: float | None = None  # if it is known

    @property
    def parents(self) -> tuple[str, ...]:
        return (self.of,)

    @property
    def traits(self) -> Traits:
        return FAMILIES[self.family_name].traits


class Item(Node):
    """Its sites are `line`, which holds its intercept and its loading, and its family's other parameter."""

    equation: ItemEquation

    def forward(self, parameters: Parameters, values: Values) -> "ItemConditional":
        return ItemConditional(self, parameters, values)


class ItemConditional(Conditional):
    equation: ItemEquation

    @cached_property
    def family(self) -> Family:
        equation = self.equation
        eta = self.values[equation.of]
        if not equation.is_marker:
            intercept, loading = self.parameters[equation.site("line")].unbind(-1)
            eta = intercept.addcmul(loading, eta - equation.centre)
        kind = FAMILIES[equation.family_name]
        others = {}
        for parameter in kind.parameters:
            value = self.parameters.get(equation.site(parameter.name))
            if value is None:  # the sd is known, or there is one threshold and so no gap between thresholds
                value = eta.new_zeros(1, 0) if equation.sd is None else eta.new_full((1,), equation.sd)
            others[parameter.name] = value if parameter.is_vector else value[..., 0]
        return kind(eta=eta, link=equation.link, **others)

    def value(self, noise: Tensor) -> Tensor:
        """Map standard normal noise, [..., rows, 1], to the item's values, [..., rows]."""
        value = self.family.value(noise[..., 0])
        support = self.equation.support
        return value.new_tensor(support)[value.long()] if support else value

    def log_prob(self, value: Tensor) -> Tensor:
        support = self.equation.support
        if support:
            value = torch.searchsorted(value.new_tensor(support), value.contiguous()).to(value.dtype)
        return self.family.log_prob(value)


def with_items(
    model: StructuralModel,
    plans: Mapping[str, Sequence[ItemPlan]],
    table: Table,
    data: Dataset,
    stated: Stated,
) -> StructuralModel:
    """Make the nodes that `plans` names latent, and add their items. One item alone has a known error."""
    changed: list[Node] = [
        _with_latent_priors(node, name in plans, table, data, stated)
        for name, node in model.nodes.items()
        if isinstance(node, Regression) and plans.keys() & set(node.equation.columns)
    ]
    for latent, items in plans.items():
        changed += [_item(latent, plan, items, table, stated.prior_scale) for plan in items]
    return model.with_nodes(*changed)


def _with_latent_priors(
    node: Regression, is_latent: bool, table: Table, data: Dataset, stated: Stated
) -> Regression:
    """Return the node of an equation that has a latent variable on either side, with a firmer prior on its sd."""
    equation = node.equation
    priors = dict(node.priors)
    if is_latent:
        # Bands follow what was measured, and would here be cut on random draws of what was not.
        equation = replace(equation, latent=True, bands=())
    if equation.traits.normal:
        count = len(equation.arms) or 1
        sd = float(pooled_least_squares(r_factors(equation, data)).residual_sd)
        covariance = np.full((count, count), LATENT_LOG_SD_SPREAD**2)
        if count > 1:
            covariance += LATENT_ARM_SPREAD**2 * np.eye(count)
        scale = np.linalg.cholesky(covariance)
        priors[equation.site("sd")] = Prior(
            np.full(count, np.log(0.8 * sd)), stated.prior_scale * scale, "log"
        )
        of_equation = stated.priors.get(equation.name, {})
        of_sds = {name: prior for name, prior in of_equation.items() if name.partition("[")[0] == "sd"}
        priors = with_stated(priors, of_sds, equation, table)
    return Regression(equation, priors)


def _item(latent: str, plan: ItemPlan, items: Sequence[ItemPlan], table: Table, prior_scale: float) -> Item:
    marker = items[0]
    column = table[plan.name]
    equation = ItemEquation(
        name=plan.name,
        prefix=site_prefix(plan.name, table.columns),
        support=tuple(column.distinct.tolist()) if plan.family.traits.has_levels else (),
        for_gaps=True,
        of=latent,
        family_name=plan.family.name,
        link=plan.link,
        is_marker=plan is marker,
        centre=marker.intercept,
        sd=plan.sd if len(items) == 1 else None,
    )
    priors = {}
    item_sd = np.hypot(plan.loading, plan.sd)
    if not equation.is_marker:
        scale = LINE_SPREAD * item_sd * np.diag([1, 1 / marker.loading])
        start = np.array([plan.intercept, plan.loading / marker.loading])
        priors[equation.site("line")] = Prior(
            np.array([plan.intercept, 0]), scale, initial=(start, INITIAL_LINE_SCALE * scale)
        )
    if plan.family.traits.normal and equation.sd is None:
        spread = np.full((1, 1), LATENT_LOG_SD_SPREAD)
        priors[equation.site("sd")] = Prior(
            np.log([item_sd / 2]), spread, "log", initial=(np.log([plan.sd]), spread)
        )
    elif len(equation.support) > 2:
        positions = np.searchsorted(column.distinct, column.values[~column.gaps])
        gaps, sd = plan.family.default_prior(positions, plan.link).others["gap"]
        priors[equation.site("gap")] = Prior(
            gaps + np.log(item_sd / plan.sd), sd * np.eye(np.size(gaps)), "log"
        )
    return Item(equation, scaled_priors(priors, prior_scale))
