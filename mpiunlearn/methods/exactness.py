"""Whether a method's phases leave nothing of what is forgotten, in a way that `verify` can show."""

from collections.abc import Sequence
from typing import Literal

from mpiunlearn.data.names import listed
from mpiunlearn.data.preprocessing.description import Description
from mpiunlearn.methods.base import Method
from mpiunlearn.methods.ensemble import Ensemble
from mpiunlearn.protocol.plan import Phase, Request

Proof = Literal["replay", "isolation"]


def derive(
    method: Method, phases: Sequence[Phase], requests: Sequence[Request], data: Description | None
) -> tuple[Proof | None, str | None]:
    """The proof that there will be and, for a method that calls itself exact, any reason why this job is not."""
    if not method.exact:
        return None, None
    doubt = _doubt(data, requests) if data else None
    only_drops = all(request.departs for request in requests) and not any(p.step or p.restart for p in phases)
    if only_drops and method.algorithm and issubclass(method.algorithm, Ensemble):
        if data and derives_again(data, requests):
            keys = listed(data.from_clients)
            return (
                None,
                f"all clients' rows decided the models' inputs or outputs; stating {keys} would mend it",
            )
        return "isolation", doubt
    flaws = {
        "its first phase is no restart, so the old model lives on": not phases[0].restart,
        "the leaver acts in it": any(phase.needs_leaver for phase in phases),
        "it is an oracle, which reads what is to be forgotten": method.oracle,
    }
    flaw = next((flaw for flaw, applies in flaws.items() if applies), None)
    return (None, f"the method calls itself exact, but {flaw}") if flaw else ("replay", doubt)


def derives_again(data: Description, requests: Sequence[Request]) -> bool:
    """Whether an exact job must first derive the encoding from what stays."""
    if data.fitted:
        return True
    return bool(data.from_clients) and any(request.name not in data.served_as_encoded for request in requests)


def _doubt(data: Description, requests: Sequence[Request]) -> str | None:
    reasons = [why for request in requests for why in data.served_as_encoded.get(request.name, ())]
    return next(iter(reasons + data.entangled), None)
