"""Every formula against the exact truth of a random structural model with binary variables."""

from collections import Counter
from itertools import combinations, product

import numpy as np

from chirho_mediation.study.graph.dagitty import read_graph
from chirho_mediation.study.graph.expressions import evaluate_on_table
from chirho_mediation.study.graph.regressions import regression_plan
from chirho_mediation.study.graph.verdicts import Verdicts


class Model:
    """Each variable is a function of its parents and a three-valued noise.

    Every combination of noises is one person.
    """

    def __init__(self, rng):
        self.names = [f"V{i}" for i in range(rng.integers(4, 7))]
        edges = [pair for pair in combinations(self.names, 2) if rng.random() < 0.5]
        pairs = list(combinations(self.names, 2))
        hidden = {
            f"U{i}": pairs[j] for i, j in enumerate(rng.choice(len(pairs), rng.integers(1, 4), replace=False))
        }
        edges += [(cause, name) for cause, pair in hidden.items() for name in pair]
        self.text = ";".join(
            [*self.names, *(f"{a} -> {b}" for a, b in edges), *(f"{cause} [latent]" for cause in hidden)]
        )
        self.parents = {name: [a for a, b in edges if b == name] for name in self.names}
        sizes = dict.fromkeys(self.names, 3) | dict.fromkeys(hidden, 2)
        self.noise = dict(zip(sizes, np.indices(list(sizes.values())).reshape(len(sizes), -1), strict=True))
        self.weight = np.prod(
            [rng.dirichlet([3] * size)[self.noise[name]] for name, size in sizes.items()], axis=0
        )
        # Each setting of the parents leaves both values possible.
        cases = [rng.permutation([0, 1, rng.integers(2)]) for _ in range(50)]
        self.table = {
            name: np.array(cases)[rng.integers(50, size=[2] * len(self.parents[name]))] for name in self.names
        }

    def run(self, **held):
        values = {name: x for name, x in self.noise.items() if name not in self.names}
        for name in self.names:
            natural = self.table[name][(*(values[parent] for parent in self.parents[name]), self.noise[name])]
            values[name] = np.broadcast_to(held.get(name, natural), natural.shape)
        return values

    def joint(self):
        table, values = np.zeros([2] * len(self.names)), self.run()
        np.add.at(table, tuple(values[name] for name in self.names), self.weight)
        return table


def truths(model, x, mediators, y, given):
    def mean(values, among=True):
        return (model.weight * among) @ values / (model.weight * among).sum()

    seen, control = model.run(), model.run(**{x: 0})
    found = {
        "te": mean(model.run(**{x: 1})[y]),
        "ett": mean(control[y], seen[x] == 1),
        "cde": mean(model.run(**{x: 1}, **dict.fromkeys(mediators, 1))[y]),
        "natural": mean(model.run(**{x: 1}, **{m: control[m] for m in mediators})[y]),
        "path": mean(model.run(**{x: 1, mediators[0]: control[mediators[0]]})[y]),
        "interventional": 0,
    }
    for stratum, drawn in product(product((0, 1), repeat=len(given)), product((0, 1), repeat=len(mediators))):
        among = np.all([seen[name] == value for name, value in zip(given, stratum, strict=True)], axis=0)
        chance = mean(
            np.all([control[m] == value for m, value in zip(mediators, drawn, strict=True)], axis=0) & among
        )
        found["interventional"] += chance * mean(
            model.run(**{x: 1}, **dict(zip(mediators, drawn, strict=True)))[y], among
        )
    return found


def test_every_formula_equals_the_truth():
    rng, checked = np.random.default_rng(0), Counter()
    for _ in range(700):
        model = Model(rng)
        x, *mediators = sorted(map(str, rng.choice(model.names[:-1], rng.integers(2, 4), replace=False)))
        y, graph = model.names[-1], read_graph(model.text)
        verdicts = Verdicts(graph, [x], y, mediators)
        found = {
            key: verdicts.verdict(key) for key in ("te", "ett", "cde", "natural", "path", "interventional")
        }
        truth = truths(model, x, verdicts.mediators, y, found["interventional"].adjust or [])
        axes = {name: position - len(model.names) for position, name in enumerate(model.names)}
        for key, verdict in found.items():
            checked[key, verdict.strategy] += 1
            if verdict.identified:
                value = evaluate_on_table(
                    verdict.formula, model.joint(), axes, {"x": 1, "x*": 0, "m": 1, "m1": 1, "m2": 1}
                )
                assert value.size == 2, (model.text, key)
                assert abs(value.ravel()[1] - truth[key]) < 1e-9, (model.text, x, mediators, key)
        if plan := regression_plan(graph, x, mediators, y):
            checked["regressions", bool(plan.post_treatment)] += 1
            if plan.post_treatment:
                expected = truths(model, x, plan.mediators, y, plan.covariates)["interventional"]
            elif found["natural"].identified:
                expected = truth["natural"]
            else:
                continue
            assert abs(by_regressions(model, plan, x, y) - expected) < 1e-9, (model.text, x, mediators)
    rare = [
        ("te", "front door"),
        ("te", "general formula"),
        ("natural", "edge g-formula"),
        ("natural", None),
        ("regressions", True),
    ]
    assert min(checked[case] for case in rare) >= 5, checked


def by_regressions(model, plan, x, y):
    """What `mediate` would compute for Y(1, M(0)) from the plan's regressions, with unlimited data."""
    joint, axis = model.joint(), {name: position for position, name in enumerate(model.names)}

    def margin(names):
        return joint.sum(tuple(a for name, a in axis.items() if name not in names), keepdims=True)

    def chain(names, arm):
        total = np.ones([1] * joint.ndim)
        for name in names:
            factor = margin([name, *plan.predictors[name]]) / margin(plan.predictors[name])
            total = total * (factor.take([arm], axis[x]) if x in plan.predictors[name] else factor)
        return total

    drawn = chain([*plan.post_treatment, *plan.mediators], 0).sum(
        tuple(axis[name] for name in plan.post_treatment), keepdims=True
    )
    return (margin(plan.covariates) * drawn * chain([*plan.post_treatment, y], 1)).take(1, axis[y]).sum()
