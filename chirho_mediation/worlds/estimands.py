"""The effects, each as a contrast of worlds."""

from chirho_mediation.spec.contrast import Arms
from chirho_mediation.spec.roles import Roles
from chirho_mediation.worlds.world import Estimand, World, difference

# key, title, then each of the two worlds as (the outcome's arm, the mediators' arm)
_NATURAL = (
    ("te", "total effect", (1, 1), (0, 0)),
    ("pnde", "natural direct effect (NDE)", (1, 0), (0, 0)),
    ("tnie", "natural indirect effect (NIE)", (1, 1), (1, 0)),
    ("tnde", "total direct effect", (1, 1), (0, 1)),
    ("pnie", "pure indirect effect", (0, 1), (0, 0)),
)


def natural_effects(roles: Roles, arms: Arms) -> list[Estimand]:
    value = (arms.control, arms.treated)
    return [
        difference(
            key,
            title,
            " - ".join(f"Y({outer}, M({inner}))" for outer, inner in pair),
            *(
                World.nested(roles.outcome, value[outer], roles.mediators, value[inner])
                for outer, inner in pair
            ),
        )
        for key, title, *pair in _NATURAL
    ]
