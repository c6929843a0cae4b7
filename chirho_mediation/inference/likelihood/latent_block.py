"""The nodes that give or read a latent variable, as one node in which those variables are integrated out, row by row.

Equations that are normal and linear in them have an exact integral. For the others, a normal approximation joins
that integral, and Gauss-Hermite quadrature weighs in what it misses. Nodes that read the same latent variables share a
quadrature, and the few quadratures are joined by one step of expectation propagation. Items with
levels, and curves, take a grid in place of those points, in every row that it suits.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations_with_replacement, product

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.errors import OptionError, listing
from chirho_mediation.inference.likelihood import normal_forms as forms
from chirho_mediation.inference.likelihood.joined_noise import Partners, Residual, whitened
from chirho_mediation.inference.likelihood.latent_grid import Answers, Grid, GridIntegral
from chirho_mediation.inference.likelihood.normal_forms import ONE, Integral, total
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.equation import Equation
from chirho_mediation.model.families.normal import HALF_LOG_TAU
from chirho_mediation.model.measurement import Item
from chirho_mediation.model.node import Conditional, Node, Parameters
from chirho_mediation.model.regression import Regression
from chirho_mediation.model.transforms import Values
from chirho_mediation.numerics.curvature import map_eigenvalues

ROW = "<row>"
QUADRATURE_NODES = (9, 5, 4, 3, 3)  # along each coordinate, by their number
STEP = 0.3  # of a latent variable's sd, over which a curve's slope is taken
MAX_ADAPTATION_ROUNDS = 10
ADAPTATION_TOLERANCE = 0.1  # of a row's posterior sd
DAMPING = 0.7


@dataclass(frozen=True, kw_only=True)
class _BlockEquation(Equation):
    reads: tuple[str, ...]
    numbers: int

    @property
    def parents(self) -> tuple[str, ...]:
        return self.reads

    @property
    def width(self) -> int:
        return self.numbers


@dataclass(eq=False)
class _Group:
    """Nodes that read the same coordinates, and are not both normal and linear in them."""

    coordinates: tuple[int, ...]
    nodes: list[Node]
    z: Tensor  # [points, coordinates]
    log_weights: Tensor
    # A normal form, for every row of the table.
    approximation: dict[tuple[int, int], Tensor] = field(default_factory=dict)
    takes_grid: bool = (
        False  # it is about one normal latent variable, and is cheaper at points that rows share
    )
    answers: Answers | None = None  # to its items with levels, if it does
    grid: Grid | None = None


class Proposer(Node):
    """Suggests values for a member's gaps, from the latent variables' rough scores. The block scores them."""

    def __init__(self, member: Node) -> None:
        super().__init__(member.equation, {})
        self.__dict__.update(member=member)

    def forward(self, parameters: Parameters, values: Values) -> Conditional:
        return self.member.forward(parameters, values)

    def log_prob(self, parameters: Parameters, values: Values) -> Tensor:
        return torch.zeros_like(values[self.equation.name])


class LatentBlock(Node):
    """A normal latent variable's coordinate is its standardised value. Any other's is its noise."""

    def __init__(
        self,
        members: Sequence[Node],
        latent: Sequence[str],
        data: Dataset,
        incomplete: Collection[str],
        joined: Mapping[str, Partners],
    ) -> None:
        """The gaps of the `incomplete` columns are integrated out elsewhere. Other gaps only silence their own node."""
        nodes = {node.equation.name: node for node in members}
        columns = dict.fromkeys(
            name for node in members for name in node.equation.columns if name not in latent
        )
        scales = {
            name: (float(data.values[name].mean()), float(data.values[name].std()))
            for name in latent
            if _is_normal(nodes[name])
        }
        filled = {name: torch.as_tensor(_with_any_value(data, name), device=data.device) for name in columns}
        depends_on: dict[str, set[int]] = {}  # the coordinates that move each latent variable
        for number, name in enumerate(latent):
            parents = () if name in scales else nodes[name].equation.parents
            depends_on[name] = {number}.union(*(depends_on.get(parent, ()) for parent in parents))
        scored = [node for name, node in nodes.items() if name in scales or name not in latent]
        coordinates = {}
        for node in scored:
            read = set().union(*(depends_on.get(column, ()) for column in node.equation.columns))
            coordinates[node] = tuple(sorted(read))
        normal = [
            n
            for n in scored
            if _is_normal(n) and set(n.equation.columns).intersection(latent) <= scales.keys()
        ]
        exact = [node for node in normal if _is_linear(node, set(latent))]
        by_coordinates: dict[tuple[int, ...], list[Node]] = {}
        for node in scored:
            if node not in exact:
                by_coordinates.setdefault(coordinates[node], []).append(node)
        like = torch.zeros((), dtype=torch.float64, device=data.device)
        groups = [
            _group(key, readers, set(readers) <= set(normal), latent, like)
            for key, readers in by_coordinates.items()
        ]
        reads = tuple(name for name in columns if name in incomplete or not data.gaps[name].any())
        numbers = len(latent) + 1 + max((len(group.z) for group in groups), default=0)
        super().__init__(
            _BlockEquation(name=ROW, prefix=ROW, reads=reads, numbers=numbers),
            {site: prior for node in members for site, prior in node.priors.items()},
        )
        masks = {}
        for name, node in nodes.items():
            if name not in (*latent, *incomplete):
                seen = data.observed(node.equation.responses)
                if not seen.all():
                    masks[name] = torch.as_tensor(seen, device=data.device)
        for group in groups:
            if len(group.coordinates) == 1 and latent[group.coordinates[0]] in scales:
                items = [node for node in group.nodes if isinstance(node, Item) and node.equation.support]
                group.answers = Answers(items, filled, masks) if items else None
                group.takes_grid = bool(items) or not all(
                    _is_linear(node, set(latent)) for node in group.nodes
                )
        self.__dict__.update(
            members=nodes,
            latent=latent,
            scales=scales,
            filled=filled,
            masks=masks,
            coordinates=coordinates,
            normal=normal,
            exact=exact,
            joined=joined,
            groups=groups,
            centres=[like.new_zeros(data.rows) for _ in latent],
        )

    def forward(self, parameters: Parameters, values: Values) -> Conditional:
        raise TypeError("a block is scored, and never sampled")

    def log_prob(self, parameters: Parameters, values: Values) -> Tensor:
        rows = _Rows(self, parameters, values)
        corrections = [rows.correction(group) for group in self.groups]
        integral = rows.integral
        if len(corrections) > 1:
            updated = forms.product([rows.form, *(update for _, update in corrections)])
            integral = Integral.of(updated, len(self.latent))
        log_jacobian = sum(np.log(sd) for _, sd in self.scales.values())
        return total([integral.log_total + log_jacobian, *(log_mean for log_mean, _ in corrections)])

    def adapt(self, parameters: Parameters) -> bool:
        """Fit each row's normal approximations by natural-gradient steps of variational inference."""
        parameters = {site: parameters[site].reshape(1, -1) for site in self.priors}
        if not self.groups:
            return False
        for number in range(MAX_ADAPTATION_ROUNDS):
            rows = _Rows(self, parameters, self._every_row())
            moves = []
            for group in self.groups:
                group.approximation = rows.improved(group, DAMPING if number > 1 else 1.0)
            for i, (before, mean) in enumerate(zip(self.centres, rows.integral.mean, strict=True)):
                moves.append(((mean - before).abs() / rows.integral.covariance[i][i].sqrt()).mean())
                self.centres[i] = mean.expand_as(before)
            if number and max(moves) < ADAPTATION_TOLERANCE:
                break
        integral = _Rows(self, parameters, self._every_row()).integral
        for group in self.groups:
            if group.takes_grid:
                (i,) = group.coordinates
                group.grid = Grid.covering(integral.mean[i], integral.covariance[i][i].sqrt())
        return True

    def draw(
        self, parameters: Parameters, gaps_filled: Values, rng: np.random.Generator
    ) -> dict[str, Tensor]:
        """Return plausible values [draws, rows] of each latent variable, for parameters [draws, 1, size]."""
        rows = _Rows(self, parameters, {**self._every_row(), **gaps_filled})
        every = range(len(self.latent))
        shape = (len(next(iter(parameters.values()))), len(rows.index))
        z = rows.like.new_tensor(rng.standard_normal((len(every), *shape)))
        values = rows.values_at(rows.integral.at(every, rows.integral.factor(every), list(z)))
        return {name: values[name].expand(shape) for name in self.latent}

    def _every_row(self) -> dict[str, Tensor]:
        return {
            ROW: torch.arange(len(self.centres[0]), device=self.centres[0].device).double(),
            **self.filled,
        }


class _Rows:
    """A block's normal integral, for some rows and parameters."""

    def __init__(self, block: LatentBlock, parameters: Parameters, values: Values) -> None:
        self.block = block
        self.parameters = parameters
        self.index = values[ROW].long()
        self.like = values[ROW]
        self.values = {
            name: values[name] if name in values else x[self.index] for name, x in block.filled.items()
        }
        self.depth = max(
            *(x.dim() for x in values.values()), *(parameters[site].dim() - 1 for site in block.priors)
        )
        self.approximations = {group: self._approximation(group) for group in block.groups}
        one = self.like.new_ones(())
        noise = (
            forms.square({i: one, ONE: 0 * one}, -HALF_LOG_TAU * one)
            for i, name in enumerate(block.latent)
            if name not in block.scales
        )
        residuals = {node.equation.name: self._linearised(node, is_curved=False) for node in block.exact}
        residuals |= whitened(residuals, block.joined, parameters)
        exact = (forms.square(*residual) for residual in residuals.values())
        self.form = forms.product([*noise, *exact, *self.approximations.values()])
        self.integral = Integral.of(self.form, len(block.latent))

    def _approximation(self, group: _Group) -> forms.Form:
        """Multiply a group's fitted normal form by the tangents of its normal nodes."""
        fitted = {pair: x[self.index] for pair, x in group.approximation.items()}
        normal = [node for node in group.nodes if node in self.block.normal]
        tangents = [forms.square(*self._linearised(node, is_curved=True)) for node in normal]
        return forms.product([fitted, *tangents])

    def leading(self, x: Tensor) -> Tensor:
        """Put a vector's axis before all others."""
        return x.view(-1, *[1] * self.depth)

    def values_at(self, x: Mapping[int, Tensor]) -> dict[str, Tensor]:
        """Return the columns, with the latent variables at these coordinates."""
        values = dict(self.values)
        block = self.block
        for number, name in enumerate(block.latent):
            if number not in x:
                continue
            if name in block.scales:
                mean, sd = block.scales[name]
                values[name] = mean + sd * x[number]
            else:
                given = values or {ROW: self.like}
                values[name] = block.members[name].forward(self.parameters, given).value(x[number][..., None])
        return values

    def correction(self, group: _Group) -> tuple[Tensor, forms.Form]:
        """Return the log of the mean of what a group's approximation misses, [..., rows], and an update.

        That is a normal form with a mean of 1, which moves the coordinates' mean as far as what is missed does. From a
        grid it gives their variance too. A lone group needs none.
        """
        if not group.grid:
            log_mean, tilts = self._by_points(group)
            return log_mean, self._tilting(tilts) if tilts else {}
        (i,) = group.coordinates
        mean_before = self.integral.mean[i]
        variance_before = self.integral.covariance[i][i]
        log_mean, mean, variance, is_sound = self._on_grid(group)
        if not is_sound.all():
            by_points, tilts = self._by_points(group)
            log_mean = log_mean.where(is_sound, by_points)
            mean = mean.where(is_sound, mean_before + variance_before * tilts.get(i, 0.0))
            variance = variance.where(is_sound, variance_before)
        # The updated approximation is kept concave, so that all of them together have an integral.
        precision_before = 1 / variance_before
        precision = (1 / variance).maximum(precision_before - self.approximations[group][i, i])
        slope = precision * mean
        slope_before = precision_before * mean_before
        return log_mean, {
            (i, i): precision - precision_before,
            (ONE, i): slope_before - slope,
            (ONE, ONE): slope * mean - slope_before * mean_before - (precision * variance_before).log(),
        }

    def _by_points(self, group: _Group) -> tuple[Tensor, dict[int, Tensor]]:
        """Return the log of that mean, and the slope along each coordinate that would move the mean as far."""
        factor, missed = self.missed(group)
        weights = missed + self.leading(group.log_weights)
        if len(self.block.groups) == 1:
            return weights.logsumexp(0), {}
        tilt = list(torch.tensordot(group.z.T, weights.softmax(0), 1))
        for i in reversed(range(len(tilt))):
            later = sum(factor[j][i] * tilt[j] for j in range(i + 1, len(tilt)))
            tilt[i] = (tilt[i] - later) / factor[i][i]
        return weights.logsumexp(0), dict(zip(group.coordinates, tilt, strict=True))

    def _tilting(self, tilts: Mapping[int, Tensor]) -> forms.Form:
        """Return the exponential of a plane with these slopes, over its mean."""
        integral = self.integral
        twice_log_mean = total(
            tilt * (2 * integral.mean[i] + total(integral.covariance[i][j] * x for j, x in tilts.items()))
            for i, tilt in tilts.items()
        )
        return {(ONE, i): -tilt for i, tilt in tilts.items()} | {(ONE, ONE): twice_log_mean}

    def _on_grid(self, group: _Group) -> GridIntegral:
        """Integrate a group's density times the normal margin of its coordinate, over its approximation."""
        assert group.grid
        (i,) = group.coordinates
        values = self.values_at({i: self.leading(group.grid.points)})
        answers = group.answers
        densities = [
            self._masked(node, node.log_prob(self.parameters, values))
            for node in group.nodes
            if not (answers and node in answers.items)
        ]
        if answers:
            densities.append(answers.log_prob(self.parameters, values[self.block.latent[i]], self.index))
        mean = self.integral.mean[i]
        precision = 1 / self.integral.covariance[i][i]
        approximation = self.approximations[group]
        slope = precision * mean
        constant = 0.5 * (precision.log() - slope * mean + approximation.get((ONE, ONE), 0.0)) - HALF_LOG_TAU
        polynomial = [constant, slope + approximation[ONE, i], 0.5 * (approximation[i, i] - precision)]
        return group.grid.integral(total(densities), polynomial)

    def missed(self, group: _Group) -> tuple[list[list[Tensor]], Tensor]:
        """Return the factor that places a group's points, and there its log-density less its approximation's."""
        factor = self.integral.factor(group.coordinates)
        x = self.integral.at(group.coordinates, factor, [self.leading(z) for z in group.z.T])
        values = self.values_at(x)
        density = total(self._masked(node, node.log_prob(self.parameters, values)) for node in group.nodes)
        approximation = self.approximations[group]
        if approximation:
            density = density - forms.log_value(approximation, x)
        return factor, density.nan_to_num(-1e6, neginf=-1e6)

    def improved(self, group: _Group, rate: float) -> dict[tuple[int, int], Tensor]:
        """Add the best quadratic fit of what is missed, by Stein's identities. It is kept concave."""
        coordinates = group.coordinates
        z = group.z
        weights = group.log_weights.exp()
        factor, missed = self.missed(group)
        missed = missed - weights @ missed
        eye = z.new_ones(len(coordinates)).diag()

        def matrix(entry: Mapping[tuple[int, int], Tensor], columns: Sequence[int]) -> Tensor:
            cells = [
                entry.get((i, j), 0 * self.like).expand_as(self.like) for i in coordinates for j in columns
            ]
            return torch.stack(cells, -1).view(-1, len(coordinates), len(columns))

        cells = {
            (i, j): x
            for i, row in zip(coordinates, factor, strict=True)
            for j, x in zip(coordinates, row, strict=False)
        }
        whitener = torch.linalg.solve_triangular(matrix(cells, coordinates), eye, upper=False)
        mean = matrix({(i, ONE): self.integral.mean[i] for i in coordinates}, [ONE])
        before = {key: x for (i, j), x in group.approximation.items() for key in ((i, j), (j, i))}
        slope = -matrix(before, coordinates) @ mean - matrix(before, [ONE])
        gradient = torch.einsum("k,ki,kn->ni", weights, z, missed)
        hessian = torch.einsum("k,ki,kj,kn->nij", weights, z, z, missed)
        slope = slope + rate * whitener.mT @ gradient[..., None]
        precision = matrix(before, coordinates) - rate * whitener.mT @ hessian @ whitener
        precision = map_eigenvalues(precision, lambda values: values.clamp(min=0))
        linear = -(slope + precision @ mean)[..., 0]
        pairs = combinations_with_replacement(range(len(coordinates)), 2)
        quadratic = {(coordinates[i], coordinates[j]): precision[:, i, j] for i, j in pairs}
        return quadratic | {(ONE, coordinates[i]): linear[:, i] for i in range(len(coordinates))}

    def _linearised(self, node: Node, is_curved: bool) -> Residual:
        """A normal node's density, with its mean as a plane, which touches a curve at each row's likeliest point."""
        coordinates = self.block.coordinates[node]
        name = node.equation.name
        steps = torch.nn.functional.pad(self.like.new_full((len(coordinates),), STEP).diag(), (1, 0))
        centre = {i: self.block.centres[i][self.index] for i in coordinates if is_curved}
        values = self.values_at(
            {i: self.leading(step) + centre.get(i, 0.0) for i, step in zip(coordinates, steps, strict=True)}
        )
        conditional = node.forward(self.parameters, values)
        family = conditional.family
        y = values[name]
        y = node.equation.position(y) if isinstance(node, Regression) else y
        constant = -family.sd.log() - HALF_LOG_TAU - (y.log() if family.link == "log" else 0)
        if name in self.block.scales:
            errors = y - family.eta
            at_centre = errors[0]
        else:  # only the intercept need have an entry for each row
            errors = -family.eta if coordinates else -family.eta[None]
            at_centre = family.linearised(y) + errors[0]
        slopes = {
            i: (x - errors[0]) / (STEP * family.sd) for i, x in zip(coordinates, errors[1:], strict=True)
        }
        intercept = at_centre / family.sd - sum(slopes[i] * x for i, x in centre.items())
        residual = {i: self._masked(node, x) for i, x in (slopes | {ONE: intercept}).items()}
        return Residual(residual, self._masked(node, constant))

    def _masked(self, node: Node, x: Tensor) -> Tensor:
        mask = self.block.masks.get(node.equation.name)
        return x if mask is None else x.where(mask[self.index], 0.0)


def _with_any_value(data: Dataset, name: str) -> np.ndarray:
    """Put an observed value in a column's gaps, so that the densities which are masked there stay finite."""
    values = data.values[name]
    return np.where(data.gaps[name], values[np.argmin(data.gaps[name])], values)


def _is_normal(node: Node) -> bool:
    if type(node) is Regression:
        return node.equation.traits.normal and not node.equation.point_masses
    return isinstance(node, Item) and node.equation.traits.normal


def _is_linear(node: Node, latent: set[str]) -> bool:
    return not isinstance(node, Regression) or node.equation.has_predictor_linear_in(latent)


def _group(
    coordinates: tuple[int, ...], nodes: list[Node], is_normal: bool, latent: Sequence[str], like: Tensor
) -> _Group:
    if len(coordinates) > len(QUADRATURE_NODES):
        names = listing(latent[i] for i in coordinates)
        raise OptionError(
            f"the equation for {nodes[0].equation.name!r} is not linear in {names}, and at "
            f"most {len(QUADRATURE_NODES)} latent variables can be integrated out of such an equation"
        )
    order = 3 if is_normal and len(coordinates) > 1 else QUADRATURE_NODES[len(coordinates) - 1]
    points, weights = np.polynomial.hermite_e.hermegauss(order)
    z = list(product(points.tolist(), repeat=len(coordinates)))
    log_weights = np.sum(list(product(np.log(weights / weights.sum()), repeat=len(coordinates))), 1)
    return _Group(coordinates, nodes, like.new_tensor(z), like.new_tensor(log_weights))
