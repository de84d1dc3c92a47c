"""Read a study file, and lay out its trainings and their branches."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, NonNegativeInt, field_validator, model_validator

from mpiunlearn.audit.cells import CONTROL, FLOOR, TWIN, Cell
from mpiunlearn.common.documents import flattened, locate, overridden, read_mapping, validated
from mpiunlearn.common.errors import InputError, suggestion
from mpiunlearn.common.settings import Settings, canonical
from mpiunlearn.experiment.checks.everything import check
from mpiunlearn.experiment.config import Config, anchored, read_document, with_overrides
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.launch.opening.resume import branching_key
from mpiunlearn.methods.policy import Policy
from mpiunlearn.methods.registry import BUILT_IN
from mpiunlearn.report.columns import GOALS
from mpiunlearn.report.tables import BEFORE
from mpiunlearn.traces.registry import TraceSettings, by_name, reference_to

MOST_CELLS = 10_000
Overrides = dict[str, Any]
# A method's overrides, by the searched values in words. Without a search there is one, and no words.
Candidates = dict[str, Overrides]


class Tuning(Settings):
    seeds: list[NonNegativeInt] = Field(default=[100], min_length=1)
    """The seeds on which each `search` picks its options. None of them is reported."""
    minimise: str | None = None
    """The column of the results that the pick makes smallest; by default `shortfall`."""
    maximise: str | None = None
    """The column that it makes largest, in place of `minimise`."""

    @model_validator(mode="after")
    def _one_known_goal(self) -> Self:
        if self.minimise and self.maximise:
            raise ValueError("give either minimise or maximise")
        if self.goal not in GOALS:
            raise ValueError(f"the results have no column {self.goal!r}; {suggestion(self.goal, GOALS)}")
        return self

    @property
    def goal(self) -> str:
        return self.maximise or self.minimise or "shortfall"


class StudyFile(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)
    base: str | dict[str, Any]
    """A config file, the name of a shipped config, or the config itself. It needs a request."""
    set: Overrides | None = None
    """Overrides for every run."""
    settings: dict[str, Overrides | None] = {}
    """Named sets of overrides, each of which is trained on its own."""
    grid: dict[str, list[Any]] = {}
    """Values of config keys, of which every combination is trained within each setting."""
    methods: list[str | dict[str, Any]] = Field(min_length=1)
    """Names, or mappings with `method`, its options, and perhaps `label`, `set` and `search`."""
    seeds: list[NonNegativeInt] = Field(default=[0], min_length=1)
    """The seeds that are reported."""
    noise_floor: bool = True
    """Whether to retrain a second time, from other weights, to show how far two retrainings differ."""
    tuning: Tuning = Tuning()
    """How a method's `search` picks among its options."""
    against: str = TWIN
    """The label of the method to which the report gives paired differences."""

    @field_validator("grid", mode="before")
    @classmethod
    def _dotted(cls, grid: Any) -> Any:
        return flattened(grid) if isinstance(grid, dict) else grid


@dataclass(frozen=True)
class Training:
    """One training, and the configs that branch from it, by label.

    `searches` has the candidates of each label that is searched. The first stands in `branches` until one is picked.
    """

    setting: str
    seed: int
    training: Config
    branches: dict[str, Config]
    searches: dict[str, dict[str, Config]] = field(default_factory=dict)

    def picking(self, picks: Mapping[str, str]) -> "Training":
        picked = {label: self.searches[label][candidate] for label, candidate in picks.items()}
        return replace(self, branches=self.branches | picked, searches={})

    def for_tuning(self) -> "Training":
        """With each candidate as a branch, beside the twin."""
        tried = {f"{label}: {words}": c for label, own in self.searches.items() for words, c in own.items()}
        return replace(self, branches={TWIN: self.branches[TWIN]} | tried)

    def path(self, label: str | None) -> str:
        return f"runs/{folder_name(self.setting)}/seed-{self.seed}/{folder_name(label) if label else '_training'}"

    def cells(self, out: Path) -> list[Cell]:
        return [Cell(self.setting, self.seed, label, out / self.path(label)) for label in self.branches]

    def shares_training(self, label: str) -> bool:
        """A method with its own algorithm trains differently from the first round on."""
        return Policy(self.branches[label].unlearning, 1).training is None


@dataclass(frozen=True)
class Design:
    """`tasks` are reported, and `trials` are those on the tuning seeds."""

    name: str
    tasks: list[Training]
    trials: list[Training] = field(default_factory=list)
    tuning: Tuning = field(default_factory=Tuning)
    against: str = TWIN

    @property
    def parts(self) -> list["Design"]:
        """What can be done apart, as in a job array. Seeds must wait for a search, so its setting is one part."""
        if not self.trials:
            return [replace(self, tasks=[task]) for task in self.tasks]
        return [
            replace(
                self,
                tasks=[task for task in self.tasks if task.setting == setting],
                trials=[task for task in self.trials if task.setting == setting],
            )
            for setting in dict.fromkeys(task.setting for task in self.tasks)
        ]

    def check(self) -> None:
        """Every cell's graph and events, and each setting's data, model and methods with its first seed."""
        first_seeds = {tasks[0].seed for tasks in (self.tasks, self.trials) if tasks}
        for task in (*self.tasks, *self.trials):
            for label, config in task.branches.items():
                try:
                    experiment = Experiment(config)
                    if task.shares_training(label) and (key := branching_key(task.training, experiment)):
                        raise InputError(f"{key} decides the training that all methods share; vary it under `settings`")
                    if task.seed in first_seeds:
                        check(experiment)
                except InputError as error:
                    raise InputError(f"{task.setting}, {label}: {error}") from error


def load_study(name: str, overrides: Overrides) -> Design:
    path, folder = locate(name)
    document = read_mapping(path)
    if "base" not in document:
        raise InputError(f"{name}: a study names its base config, as in `base: demo`")
    own_keys = {key: value for key, value in overrides.items() if key.split(".")[0] in StudyFile.model_fields}
    study = validated(StudyFile, overridden(document, own_keys), name)
    overrides = {key: value for key, value in overrides.items() if key not in own_keys}
    settings_count = max(1, len(study.settings)) * math.prod(map(len, study.grid.values()))
    tried = sum(math.prod(map(len, search.values())) for entry in study.methods if (search := _search_of(entry, name)))
    cells = settings_count * (len(study.seeds) * len(study.methods) + len(study.tuning.seeds) * tried)
    if not 0 < cells <= MOST_CELLS:
        raise InputError(f"{name}: the study has {cells:,} cells; it may have 1 to {MOST_CELLS:,}")
    settings = _settings(study)
    _refuse_misplaced_keys(study, settings, overrides, name)
    base = read_document(study.base, folder) if isinstance(study.base, str) else _apply({}, study.base, folder)
    base = with_overrides(_apply(base, study.set or {}, folder), overrides)
    methods, tasks, trials = _methods(study, name), [], []
    if study.against not in methods:
        raise InputError(
            f"{name}: against: no method has the label {study.against!r}; {suggestion(study.against, methods)}"
        )
    tuning_seeds = study.tuning.seeds if tried else []
    if both := sorted(set(tuning_seeds) & set(study.seeds)):
        raise InputError(f"{name}: tuning.seeds: {both[0]} is also under `seeds`; tune on seeds that are not reported")
    for setting, changes in settings.items():
        for seed in dict.fromkeys([*study.seeds, *tuning_seeds]):
            config = _apply(base, changes | {"seed": seed}, folder)
            task = _task(setting, seed, config, methods, folder, f"{name} ({setting})")
            if seed in tuning_seeds:
                trials.append(task.for_tuning())
            else:
                tasks.append(task)
    return Design(path.stem, tasks, trials, study.tuning, study.against)


def _refuse_misplaced_keys(study: StudyFile, settings: dict[str, Overrides], overrides: Overrides, where: str) -> None:
    """Keys that would be overruled in silence."""
    typed, varied = flattened(overrides), [flattened(changes) for changes in settings.values()]
    for key in itertools.chain(typed, *varied):
        if key.startswith("unlearning") and key.partition(".")[2].split(".")[0] not in ("start", "fallback"):
            raise InputError(
                f"{where}: {key}: methods and their options go under `methods`, each variant with a `label:`"
            )
    if any("seed" in changes for changes in (typed, study.set or {}, *varied)):
        raise InputError(f"{where}: seed: a study lists its `seeds`")
    for key in typed:
        if all(key in changes for changes in varied):
            raise InputError(f"{where}: {key}: the study varies this key, so change its `grid` or `settings`")


def _apply(document: Mapping[str, Any], changes: Overrides, folder: Path) -> dict[str, Any]:
    """Overrides from the study file, whose paths are relative to that file."""
    return overridden(with_overrides(document, changes), anchored(changes, folder))


def _settings(study: StudyFile) -> dict[str, Overrides]:
    settings = {}
    for name, changes in (study.settings or {"": None}).items():
        for values in itertools.product(*study.grid.values()):
            point = dict(zip(study.grid, values, strict=True))
            words = [
                name,
                *(f"{key}={_in_words(value)}" for key, value in point.items()),
            ]
            settings[", ".join(filter(None, words)) or "base"] = (changes or {}) | point
    return settings


def _in_words(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str).replace('"', "")


def _search_of(entry: str | dict[str, Any], where: str) -> dict[str, list[Any]]:
    search = {} if isinstance(entry, str) else entry.get("search") or {}
    search = flattened(search) if isinstance(search, dict) else {"": None}
    if not all(isinstance(values, list) and values for values in search.values()):
        raise InputError(f"{where}: methods: `search` lists the values to try for each option, as in `lr: [0.01, 0.1]`")
    return search


def _methods(study: StudyFile, where: str) -> dict[str, Candidates]:
    """Each label's candidates. The twin and the controls are added unless the study has them."""
    methods: dict[str, Candidates] = {}
    for entry in study.methods:
        options = {"method": entry} if isinstance(entry, str) else dict(entry)
        changes, label, search = options.pop("set", None) or {}, options.pop("label", None), _search_of(entry, where)
        options.pop("search", None)
        if "method" not in options or not isinstance(changes, dict):
            raise InputError(
                f"{where}: methods: each entry is a name, or has `method:` and perhaps `label:`, `set:` and `search:`"
            )
        options["method"] = canonical(options["method"], BUILT_IN)
        if isinstance(label, bool):
            raise InputError(f"{where}: methods: YAML reads yes, no, on and off as truth values; quote the label")
        label = str(options["method"] if label in (None, "") else label)
        if label in (*methods, BEFORE) or (label in (TWIN, FLOOR) and (options["method"] != "retrain" or search)):
            raise InputError(f"{where}: methods: {label!r} is taken; give one entry another `label:`")
        if twice := sorted(search.keys() & {*options, *flattened(changes)}):
            raise InputError(f"{where}: methods: {label} both sets {twice[0]} and searches it")
        fixed = {f"unlearning.{key}": value for key, value in options.items()} | changes
        methods[label] = {}
        for values in itertools.product(*search.values()):
            point = dict(zip(search, values, strict=True))
            words = ", ".join(f"{key}={_in_words(value)}" for key, value in point.items())
            methods[label][words] = fixed | {k if "." in k else f"unlearning.{k}": v for k, v in point.items()}
    twin = methods.pop(TWIN, {"": {"unlearning.method": "retrain"}})
    floor = {FLOOR: {"": twin[""] | {"unlearning.draw": 1}}} if study.noise_floor else {}
    return {TWIN: twin} | floor | {CONTROL: {"": {"unlearning.method": "continue"}}} | methods


def _task(
    setting: str, seed: int, document: dict[str, Any], methods: dict[str, Candidates], folder: Path, where: str
) -> Training:
    base = validated(Config, document, where)
    if all(event.action == "join" for event in base.events):
        raise InputError(f"{where}: events: a study compares unlearning, so its config needs a request")
    # A head that is solved in closed form can neither train on nor start from other weights.
    solved = base.train.optimizer == "tally"
    # The audit needs the checkpoints that a purge would delete.
    document = with_overrides(document, {"unlearning.purge": False})
    configs = {}
    for label in (label for label in methods if not (solved and label in (FLOOR, CONTROL))):
        together = {"unlearning.start": "together"} if label in (TWIN, FLOOR) else {}
        for words, changes in methods[label].items():
            configs[label, words] = validated(Config, _apply(document, changes | together, folder), f"{where}, {label}")
    needed: set[str] = {*base.traces.record}
    for config in configs.values():
        for kind in by_name(Policy(config.unlearning, 1).traces).values():
            if not kind.history_free or config.traces.options_of(kind) == base.traces.options_of(kind):
                needed.add(reference_to(kind))
    used = {name for config in configs.values() for name in _traces_of(config)}
    candidates: dict[str, dict[str, Config]] = {}
    for (label, words), config in configs.items():
        candidates.setdefault(label, {})[words] = _without_others_traces(config, used)
    rounds = min(event.round for event in base.events)
    shared = {
        "rounds": rounds,
        "train.schedule_rounds": base.train.schedule_rounds,
        # Who joins later must be absent from the start.
        "events": [{"round": rounds, "client": e.client, "action": "join"} for e in base.events if e.action == "join"],
        "unlearning": "tally" if solved else "continue",
        "traces.record": sorted(needed),
    }
    training = _without_others_traces(validated(Config, with_overrides(document, shared), where), used)
    branches = {label: next(iter(own.values())) for label, own in candidates.items()}
    return Training(
        setting, seed, training, branches, {label: own for label, own in candidates.items() if "" not in own}
    )


def _traces_of(config: Config) -> set[str]:
    methods = Policy(config.unlearning, 1).methods
    return set(by_name([*config.traces.record, *(trace for method in methods for trace in method.traces)]))


def _without_others_traces(config: Config, used: set[str]) -> Config:
    """The base config may hold options for a trace that only another of the study's methods brings."""
    foreign = set(config.traces.model_extra or ()) & (used - _traces_of(config))
    return config.model_copy(update={"traces": TraceSettings(**config.traces.model_dump(exclude=foreign))})


def folder_name(text: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9]+", "-", text).strip("-")[:48].lower()
    return plain if plain == text else f"{plain}-{hashlib.sha256(text.encode()).hexdigest()[:6]}".lstrip("-")
