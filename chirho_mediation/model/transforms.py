"""A formula's expressions on tensors."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from chirho_mediation.model.splines import Breaks, SplineBasis, spline_column
from chirho_mediation.study.formula.terms import COMPARISONS, ELEMENTWISE, SPLINES, Expression

Values = Mapping[str, Tensor]
Bases = dict[tuple[Expression, Breaks], SplineBasis]  # by each spline's argument and knots

_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "+": torch.add,
    "-": torch.sub,
    "*": torch.mul,
    "/": torch.div,
    "^": torch.pow,
    **dict(zip(COMPARISONS, (torch.gt, torch.ge, torch.lt, torch.le, torch.eq, torch.ne), strict=True)),
    **{name: getattr(torch, name) for name in ELEMENTWISE},
}


def evaluate(expression: Expression, values: Values, bases: Bases | None = None) -> Tensor:
    """Compute a frozen expression from raw variables. The result has their broadcast shape.

    Calls on the same values may share their `bases`.
    """
    head, *arguments = expression
    if head == "column":
        return values[arguments[0]]
    if head == "spline":
        argument, (_, breaks), (_, pieces) = arguments
        bases = {} if bases is None else bases
        if (argument, breaks) not in bases:
            bases[argument, breaks] = SplineBasis(evaluate(argument, values), breaks)
        return bases[argument, breaks].column(pieces)
    like = next(iter(values.values()))
    if head == "number":
        return like.new_full((), arguments[0])
    if head == "^" and arguments[1][0] == "number":  # a scalar exponent has a much faster kernel
        return evaluate(arguments[0], values) ** arguments[1][1]
    return _OPERATIONS[head](*(evaluate(argument, values) for argument in arguments)).to(like.dtype)


def freeze(expression: Expression, values: Values) -> Expression:
    """Replace `center` and `scale` by arithmetic with the data's mean and sd, and fix a spline's knots.

    Recomputing them inside a counterfactual world would cancel the very shift that is asked about.
    """
    head, *arguments = expression
    if head in ("column", "number"):
        return expression
    arguments = [freeze(argument, values) for argument in arguments]
    if head not in ("center", "scale", *SPLINES):
        return (head, *arguments)
    observed = evaluate(arguments[0], values)
    observed = observed[observed.isfinite()]
    if head in SPLINES:
        curve = spline_column(head, observed.numpy(), arguments[1][1], arguments[2][1])
        return ("spline", arguments[0], *(("number", part) for part in curve))
    centred = ("-", arguments[0], ("number", observed.mean().item()))
    return centred if head == "center" else ("/", centred, ("number", observed.std().item()))
