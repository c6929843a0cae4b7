"""The common checks on random triples of features: ``python -m benchmarks.triples SEED --cases N``.

The tests cover every pair on one seed. ``--scheduled`` draws from their cases, to show the margins on another.
"""

import argparse
import random
import time
from collections import Counter

import chirho_mediation as cm
from tests.common.cases import Case, name_of, random_triple
from tests.common.relations import RELATIONS, Run
from tests.common.schedule import EVERYWHERE, STACKS, schedule

NEAR = 0.75  # of the tolerance: a relation that holds with less room is printed
VERDICTS = ("held", "near", "broken", "refused", "crashed")


def draw_triples(count: int, further: int, rng: random.Random) -> list[tuple[Case, list[str]]]:
    drawn = []
    for _ in range(count):
        case = random_triple(rng)
        names = [name for name, relation in RELATIONS.items() if relation.applies(case)]
        others = [name for name in names if name not in EVERYWHERE]
        chosen = rng.sample(others, min(further, len(others)))
        drawn.append((case, [name for name in names if name in EVERYWHERE or name in chosen]))
    return drawn


def judge(run: Run, relation: str) -> tuple[str, str]:
    try:
        finding = RELATIONS[relation].check(run)
    except cm.MediationError as error:
        return "refused", str(error)
    except Exception as error:
        return "crashed", repr(error)
    text = f"{finding.share:.2f} of the tolerance: {finding.text}"
    if not finding.holds:
        return "broken", text
    return ("near" if finding.share > NEAR else "held"), text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("--cases", type=int, default=40)
    parser.add_argument("--further", type=int, default=2, help="relations besides those that every case gets")
    parser.add_argument("--scheduled", action="store_true", help="draw from the tests' own cases")
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    if arguments.scheduled:
        cases = rng.sample(list(schedule().items()), min(arguments.cases, len(schedule())))
    else:
        cases = draw_triples(arguments.cases, arguments.further, rng)

    tally = Counter[str]()
    stacked = []
    for case, relations in cases:
        run = Run(case, arguments.seed)
        for relation in relations:
            verdict, text = judge(run, relation)
            tally[verdict] += 1
            if verdict != "held":
                print(f"{verdict:8}{name_of(case)}: {relation}: {text}", flush=True)
        stacked += [run.stacked[relation] for relation in STACKS if relation in run.stacked]
    counts = ", ".join(f"{tally[verdict]} {verdict}" for verdict in VERDICTS)
    print(f"{sum(map(bool, stacked))} of {len(stacked)} batches stacked")
    print(f"seed {arguments.seed}, {len(cases)} cases: {counts}, in {time.process_time():.0f} CPU s")
    return int(any(tally[verdict] for verdict in ("broken", "refused", "crashed")))


if __name__ == "__main__":
    raise SystemExit(main())
