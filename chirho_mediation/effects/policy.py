"""A rule for whom to treat."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from chirho_mediation.errors import FormulaError, OptionError
from chirho_mediation.model.transforms import Values, evaluate, freeze
from chirho_mediation.study.contrast import Arms, label_of
from chirho_mediation.study.formula.parse import parse_condition
from chirho_mediation.study.formula.terms import columns_of
from chirho_mediation.study.question import Question, TotalQuestion
from chirho_mediation.tables.column import Table


class Policy(NamedTuple):
    rule: str  # in words
    treats: Callable[[Values], Tensor]  # marks the rows that it treats, given their covariates


def policy_of(question: Question, table: Table, contrasts: Sequence[Arms]) -> Policy | None:
    rule = question.policy if isinstance(question, TotalQuestion) else None
    if rule is None:
        return None
    if contrasts[0].is_shift:
        raise OptionError("policy cannot go with a shift; name two values with control= and treated=")
    if isinstance(rule, str):
        return _by_comparison(rule, table)
    wanted = {table.resolve(name): table[name].encode(value, "policy") for name, value in rule.items()}

    def treats(given: Values) -> Tensor:
        return torch.stack([given[name] == value for name, value in wanted.items()]).all(0)

    return Policy(label_of(rule), treats)


def _by_comparison(rule: str, table: Table) -> Policy:
    condition = parse_condition(rule, table.resolve)
    for name in columns_of(condition):
        if table[name].kind == "text":
            raise FormulaError(
                f"a policy compares numbers, but {name!r} is text; write it as {{{name}: value}}"
            )
    observed = {name: torch.from_numpy(table[name].values) for name in columns_of(condition)}
    frozen = freeze(condition, observed)
    return Policy(rule, lambda given: evaluate(frozen, given) > 0)
