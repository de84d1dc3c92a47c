"""Before a fresh run with `data.sites`, each rank looks at its own clients' files, so that nobody opens another's."""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpiunlearn.common.errors import InputError, RunError
from mpiunlearn.data.preprocessing.survey import Survey, survey
from mpiunlearn.data.settings import DataSettings
from mpiunlearn.launch.ranks.stub import own_rank
from mpiunlearn.transport.mpi import START_UP_SECONDS

if TYPE_CHECKING:
    from mpiunlearn.experiment.config import Config
    from mpiunlearn.launch.cluster.cluster import Cluster
    from mpiunlearn.store.folder import RunFolder
    from mpiunlearn.store.launches import Placement

Document = dict[str, Any]


def question_for(config: "Config", placements: list["Placement"]) -> Document:
    plain = config.plain()
    ids = [name for event in plain["events"] for name in event.get("ids", ())]
    clients = [placement.clients for placement in placements]
    return {"data": plain["data"], "ids": ids, "private": bool(config.privacy), "clients": clients}


def answer(question: Document, rank: int) -> Document:
    settings = DataSettings.model_validate(question["data"])
    try:
        asked = question["ids"], question["private"]
        surveys = [(c, survey(settings, c, *asked).model_dump_json()) for c in question["clients"][rank]]
    except InputError as error:
        return {"error": str(error)}
    return {"surveys": surveys}


def surveys_in(answers: list[Document]) -> list[Survey]:
    if errors := [each["error"] for each in answers if "error" in each]:
        raise InputError(errors[0])
    return [Survey.model_validate_json(text) for _, text in sorted(row for each in answers for row in each["surveys"])]


def survey_on(cluster: "Cluster", folder: "RunFolder", config: "Config") -> list[Survey]:
    """Return the sites' surveys, from a short launch that writes them beside the run folder."""
    from mpiunlearn.experiment.experiment import Experiment

    placements = cluster.place(Experiment(config))
    nearest = next(filter(Path.is_dir, (folder.path, *folder.path.parents)))
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".survey-", dir=nearest)
    except OSError as error:
        raise InputError(f"--out: cannot write to {folder.path}: {error.strerror}") from error
    with scratch as place:
        Path(place, "question").write_text(json.dumps(question_for(config, placements)))
        said = cluster.run_on_ranks(placements, [sys.executable, "-m", __name__, place], START_UP_SECONDS)
        if len(paths := sorted(Path(place).glob("*.json"))) < len(placements):
            raise RunError(f"not every rank reported on its sites\n{said[-2000:]}".strip())
        return surveys_in([json.loads(path.read_text()) for path in paths])


if __name__ == "__main__":
    question, rank = Path(sys.argv[1], "question"), own_rank(os.environ)
    question.with_name(f"{rank:06}.json").write_text(json.dumps(answer(json.loads(question.read_text()), rank)))
