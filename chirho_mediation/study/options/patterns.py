"""Names with a `*`, which stand for every column that they match."""

import re
from collections.abc import Collection, Iterable, Sequence

from chirho_mediation.errors import DataError, suggestion
from chirho_mediation.study.options.assign_roles import named_columns
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.rows import column_names
from chirho_mediation.tables.read import Source


def matches(entries: Iterable[str], header: Sequence[str], taken: Collection[str | None]) -> list[str]:
    """A pattern leaves out the columns that are `taken`, and one that is itself a column's name is no pattern."""
    columns = []
    for entry in entries:
        if "*" not in entry or entry in header:
            columns.append(entry)
            continue
        pattern = re.compile(".*".join(map(re.escape, re.split(r"\*+", entry))), re.DOTALL)
        matched = [name for name in filter(pattern.fullmatch, header) if name and name not in taken]
        if not matched:
            raise DataError(f"no column matches {entry!r}; {suggestion(entry, header, 'columns')}")
        columns += matched
    return columns


def with_matches(data: Source, options: Options) -> Options:
    """Write out the patterns among the mediators and the covariates."""
    patterns = {name for name in (*options.mediators, *options.covariates) if "*" in name}
    if not patterns:
        return options
    bare = options.changed(equations={}) if options.equations.keys() & patterns else options
    header = column_names(data, [name for name in named_columns(bare) if name not in patterns], options)
    with_roles = options.changed(equations={}, priors={}, among=())
    taken = set(named_columns(with_roles)) - patterns
    for equation in options.equations.values():
        taken.update(
            filter(None, (equation.event, equation.entry, equation.exposure, equation.trials_column))
        )
    equations = {
        name: equation
        for key, equation in options.equations.items()
        for name in matches([key], header, taken)
        if name == key or name not in options.equations  # a column's own equation goes before a pattern's
    }
    return options.changed(
        mediators=matches(options.mediators, header, taken),
        covariates=matches(options.covariates, header, taken),
        blocks={block: matches(names, header, taken) for block, names in options.blocks.items()},
        equations=equations,
    )
