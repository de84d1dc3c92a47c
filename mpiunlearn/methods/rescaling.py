"""Where the clients' rows decided the model's inputs or outputs, an exact restart first derives those again."""

from mpiunlearn.data.preprocessing.survey import Survey
from mpiunlearn.methods.turn import Turn
from mpiunlearn.protocol.plan import Phase
from mpiunlearn.traces.survey import SURVEY


def _derive_again(turn: Turn) -> None:
    stayers = sorted(turn.total, key=int)
    turn.rescale([Survey.model_validate_json(turn.total[client].tobytes()) for client in stayers])


# All adopt the builder's new initial model, and its encoding with it.
RESCALE = Phase("rescale", 1, _derive_again, actors="builder", combine="adopt", restart=True, sum=SURVEY)
