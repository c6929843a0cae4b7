"""How well the items measure each latent variable."""

import numpy as np
import pandas as pd
import torch

from chirho_mediation.effects.copies import ancestors
from chirho_mediation.errors import OptionError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.measurement import Item
from chirho_mediation.numerics.regressions import sampled_rows
from chirho_mediation.numerics.rubin import interval
from chirho_mediation.randomness import Stream

POINTS = 1000
LINK_VARIANCES = {"probit": 1.0, "logit": np.pi**2 / 3}


def loadings(fit: Fit, level: float) -> pd.DataFrame:
    """Reliability is McDonald's omega for the items' sum, with reversed items turned round."""
    items = [node.equation for node in fit.model.nodes.values() if isinstance(node, Item)]
    if not items:
        raise OptionError("this fit has no items, so it has no loadings; name them with latent")
    draws, rows = {site: x.cpu().numpy() for site, x in fit.posterior.draws.items()}, []
    for latent, variance in _variances(fit).items():
        sizes, errors = [], []
        for item in (item for item in items if item.of == latent):
            loading = np.ones(len(variance)) if item.is_marker else draws[item.site("line")][:, 1]
            errors.append(LINK_VARIANCES.get(item.link) or (item.sd or draws[item.site("sd")][:, 0]) ** 2)
            sizes.append(size := loading * np.sqrt(variance))
            rows.append((latent, item.name, "loading", loading))
            rows.append((latent, item.name, "standardised loading", size / np.sqrt(size**2 + errors[-1])))
        common = np.square(sum(size * np.sign(size.mean()) for size in sizes))
        rows += [
            (latent, "", "reliability", common / (common + sum(errors))),
            (latent, "", "sd", np.sqrt(variance)),
        ]
    return pd.DataFrame(
        [
            (*names, x.mean(), x.std(ddof=1), *interval(x, level, fit.pooled_imputations, names[-1] == "sd"))
            for *names, x in rows
        ],
        columns=["latent", "item", "kind", "mean", "sd", "lower", "upper"],
    )


def _variances(fit: Fit) -> dict[str, np.ndarray]:
    """Generate the latent variables under each draw, with noise that is unrelated to the rows and has exact moments."""
    model, rng = fit.model, Stream.LOADINGS.generator(fit.settings.seed)
    generated = {
        name: model.nodes[name].equation
        for name in model.nodes
        if name in (*model.generated, *fit.roles.latent)
    }
    names = [name for name in generated if name in ancestors(generated, fit.roles.latent)]
    rows = np.resize(
        sampled_rows(np.ones(len(fit.table), dtype=bool), POINTS),
        2 * max(POINTS // len(fit.table), 1) * min(len(fit.table), POINTS),
    )
    values = fit.values(fit.table.columns, rows)
    parameters = {site: x[:, None] for site, x in fit.posterior.draws.items()}
    half = np.linalg.qr(
        rng.standard_normal((len(rows) // 2, sum(generated[name].noises for name in names)))
    ).Q
    noise = torch.as_tensor(np.vstack([half, -half]) * np.sqrt(len(half)), device=fit.device)
    with isolated():
        for name, own in zip(names, noise.split([generated[name].noises for name in names], -1), strict=True):
            values[name] = model.nodes[name](parameters, values).value(own)
    weights = fit.sampling.weights_of(rows)
    drawn = {name: values[name].cpu().numpy() for name in fit.roles.latent}
    return {
        name: np.average(np.square(x - np.average(x, 1, weights, keepdims=True)), 1, weights)
        for name, x in drawn.items()
    }
