"""Faults that the checks find in the product today. Their tests must fail, so a mended one has to leave this list."""

from tests.common.cases import Case

KNOWN_FAULTS = {}


def known_fault(case: Case, relation: str) -> str | None:
    for (variants, faulty), cause in KNOWN_FAULTS.items():
        if faulty == relation and set(variants.split(" + ")) <= set(case):
            return cause
    return None
