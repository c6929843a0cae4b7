"""What every refit under another assumption starts from."""

from collections.abc import Sequence

from chirho_mediation.assembly import with_latent_causes
from chirho_mediation.errors import OptionError, listing, suggestion
from chirho_mediation.fitting import study_behind
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.spec.options import Question
from chirho_mediation.worlds.answer import answer
from chirho_mediation.worlds.from_means import answer_from_means
from chirho_mediation.worlds.query import Outline
from chirho_mediation.worlds.readouts import Readout
from chirho_mediation.worlds.summary import Effect


def check_refit(outline: Outline, option: str) -> None:
    if not outline.model.regressions:
        raise OptionError(f"{option} cannot go with your own model; see e_values()")


def model_and_data(fit: Fit) -> tuple[StructuralModel, list[Dataset]]:
    """There is a dataset for each imputation."""
    study = study_behind(fit)
    data = [Dataset.of(table, study.sampling_of(table), fit.device) for table in study.tables]
    return with_latent_causes(fit.model, fit.roles, study.table, data[0]), data


def named_mediator(outline: Outline, name: str | None, fix: str) -> str:
    mediators = outline.roles.mediators
    if name is None and len(mediators) > 1:
        raise OptionError(f"there are several mediators, {listing(mediators)}; name the one concerned {fix}")
    found = mediators[0] if name is None else outline.table.resolve(name)
    if found not in mediators:
        raise OptionError(f"{name!r} is not a mediator; {suggestion(found, mediators, 'mediators')}")
    return found


def split_under(fit: Fit, question: Question, readouts: Sequence[Readout] = ()) -> list[Effect]:
    """Return the total, direct and indirect effects alone."""
    bare = question.bare()
    found = answer_from_means(fit, bare) if fit.has_means else answer(fit, bare, readouts=readouts)
    return [effect for effect in found.effects.values() if effect.key.in_split]
