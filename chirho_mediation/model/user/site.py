"""One sample site of a user's module, as a node of the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.errors import OptionError
from chirho_mediation.model.equation import ColumnEquation, edge_site
from chirho_mediation.model.families.family import Family, Traits
from chirho_mediation.model.node import Conditional, Node, Parameters
from chirho_mediation.model.transforms import Values
from chirho_mediation.model.user.noise import FromNoise, translation, unwrapped
from chirho_mediation.model.user.parameters import ModuleParameters
from chirho_mediation.model.user.program import seeded


@dataclass(frozen=True, kw_only=True)
class SiteEquation(ColumnEquation):
    spelling: str  # of the site, in the module
    reads: tuple[str, ...]
    # Each site before it: its spelling, its name, and a possible value.
    earlier: tuple[tuple[str, str, float], ...]
    site_traits: Traits

    @property
    def parents(self) -> tuple[str, ...]:
        return self.reads

    @property
    def traits(self) -> Traits:
        return self.site_traits

    @property
    def width(self) -> int:
        return 4  # the module holds some inputs for each row


class SiteNode(Node):
    """All of a module's sites share its parameters."""

    equation: SiteEquation

    def __init__(self, equation: SiteEquation, shared: ModuleParameters, treatment: str) -> None:
        edges = {treatment: edge_site(treatment, equation.name)} if treatment in equation.parents else {}
        super().__init__(equation, shared.priors, edges)
        self.shared = shared

    def forward(self, parameters: Parameters, values: Values) -> "SiteConditional":
        return SiteConditional(self, parameters, values)


class SiteConditional(Conditional):
    equation: SiteEquation
    node: SiteNode

    def value(self, noise: Tensor) -> Tensor:
        translated = self._translated()
        if translated is not None:
            return translated.value(noise[..., 0] if self.equation.traits.ordered else noise)
        # All that it can do is sample. One seed for all worlds and draws keeps their differences small.
        seed = int(noise.flatten()[:8].abs().sum().item() * 2**30)

        def sample(distribution: Any, rows: Tensor) -> tuple[Tensor]:
            with seeded(seed):
                return (distribution.expand(rows.shape).sample()[..., None].double(),)

        return self._ask(sample, noise[..., 0])[0][..., 0]

    def recover_noise(self, value: Tensor, fresh: Tensor) -> Tensor:
        family = self._translated()
        if not isinstance(family, Family):
            raise OptionError(
                f"the noise of a {self.equation.family_name} site, {self.equation.spelling!r}, cannot be recovered"
            )
        if self.equation.traits.ordered:
            return family.recover_noise(value, fresh[..., 0])[..., None]
        return family.recover_noise(value, fresh)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._ask(lambda d, value: (d.log_prob(value)[..., None],), value)[0][..., 0]

    @property
    def mean(self) -> Tensor:
        return self._ask(lambda d: (d.mean[..., None].double(),))[0][..., 0]

    def _translated(self) -> FromNoise | None:
        translator = translation(unwrapped(self.node.shared.program.sites[self.equation.spelling]["fn"]))
        return translator and translator.make(self._ask(translator.read))

    def _ask(self, ask: Callable[..., tuple[Tensor, ...]], *more: Tensor) -> Sequence[Tensor]:
        """Give the module one draw and flat vectors of rows at a time. Each answer is [rows, any]."""
        shared = self.node.shared
        parents = self.equation.parents
        vectors = shared.flattened(self.parameters, list(shared.shapes), self.like)
        inputs = [*map(self.parent, parents), *more]
        shape = np.broadcast_shapes(vectors.shape[:-1], *(x.shape for x in inputs))
        by_draw = [axis for axis in range(-vectors.dim() + 1, 0) if vectors.shape[axis - 1] > 1]
        front = list(range(len(by_draw)))
        vectors = vectors.flatten(0, -2)
        moved = torch.empty(shape, device="meta").movedim(by_draw, front).shape
        flat = [x.expand(shape).movedim(by_draw, front).reshape(len(vectors), -1) for x in inputs]
        rows = moved.numel() // len(vectors)

        def for_one_draw(vector: Tensor, *columns: Tensor) -> tuple[Tensor, ...]:
            given = dict(zip(parents, columns, strict=False))
            values = {
                site: given.get(name, vector.new_full((rows,), placeholder))
                for site, name, placeholder in self.equation.earlier
            }
            answers = shared.at_site(
                self.equation.spelling, vector, values, lambda d: ask(unwrapped(d), *columns[len(parents) :])
            )
            return tuple(answer.to(vector.device).expand(rows, answer.shape[-1]) for answer in answers)

        answers = shared.map_draws(for_one_draw, vectors, *flat)
        return [
            x.reshape(*moved, x.shape[-1]).movedim(front, [axis - 1 for axis in by_draw]) for x in answers
        ]
