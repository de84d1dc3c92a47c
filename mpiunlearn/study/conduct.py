"""Carry a study out. What is finished is skipped, what was cut off resumes, and a failure stays in its cell."""

import multiprocessing
import shutil
import signal
import sys
import traceback
from multiprocessing.connection import wait
from pathlib import Path

from mpiunlearn.audit.cells import STUDY_FILE, TUNING, audit_cells, failure_file, write_cells
from mpiunlearn.audit.sources import Sources, changed_files, record_sources, sources_of
from mpiunlearn.common.console import say
from mpiunlearn.common.errors import Exit, InputError, RunError
from mpiunlearn.data.names import listed
from mpiunlearn.experiment import tracing
from mpiunlearn.experiment.config import Config
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.launch.opening.folder import experiment_for, refuse_another_experiment
from mpiunlearn.launch.runner import Progress, quietly, run_job
from mpiunlearn.report.page import write_report
from mpiunlearn.store.control import Control
from mpiunlearn.store.folder import RunFolder, publish, read_json
from mpiunlearn.store.status import failure_of, read_status
from mpiunlearn.study.design import Design, Training
from mpiunlearn.study.search import pick


class Stopped(Exception):
    pass


def conduct(design: Design, out: Path, jobs: int, only: int | None, progress: Progress, redo: bool = False) -> Exit:
    """`redo` allows finished runs to be done again if a plugin that they used has changed."""
    if only is not None and only >= len(design.parts):
        raise InputError(f"--task: the study's tasks are numbered 0 to {len(design.parts) - 1}")
    if (out / STUDY_FILE).exists():
        read_json(out / STUDY_FILE)  # refuses another program's file
    ours = (out / STUDY_FILE).exists() or not out.exists() or (out.is_dir() and not any(out.glob("[!.]*")))
    if not ours:
        raise InputError(f"--out: {out} exists and is not a study folder; name a new or empty one")
    design.check()
    part = design if only is None else design.parts[only]
    runs = _runs(part.tasks, out) | _runs(part.trials, out / TUNING)
    undecided = {out / task.path(label) for task in part.tasks for label in task.searches}
    sources = {path: sources_of(config) for path, config in runs.items()}
    outdated = _outdated(sources, redo)
    _refuse_another_study({path: config for path, config in runs.items() if path not in undecided | outdated})
    for path in outdated:
        shutil.rmtree(path)
    write_cells(out, design.name, [cell for task in design.tasks for cell in task.cells(out)], design.against)
    for path in (path for path in runs if not RunFolder(path).manifest_file.exists()):
        record_sources(path, sources[path])
    try:
        tasks = _after_tuning(design, part, out, jobs, progress) if part.trials else part.tasks
        codes = _do_all(tasks, out, jobs, progress)
    except Stopped:
        say("Stopped with a checkpoint; the same command continues.")
        return Exit.STOPPED
    if only is None:
        write_report(out)
    return Exit.FAILED if any(codes) else Exit.FINISHED


def _runs(tasks: list[Training], out: Path) -> dict[Path, Config]:
    runs = {}
    for task in tasks:
        runs[out / task.path(None)] = _as_recorded(task.training, RunFolder(out / task.path(None)))
        runs |= {out / task.path(label): config for label, config in task.branches.items()}
    return runs


def _outdated(sources: dict[Path, Sources], redo: bool) -> set[Path]:
    """The runs that must start over. An unfinished one has no result to lose, and cannot go on with other code."""
    changes = {
        path: changed_files(path, now) for path, now in sources.items() if RunFolder(path).manifest_file.exists()
    }
    changes = {path: files for path, files in changes.items() if files}
    finished = [path for path in changes if read_status(RunFolder(path)).state == "finished"]
    if finished and not redo:
        files = sorted({file for path in finished for file in changes[path]})
        raise InputError(
            f"the source of {listed(files, 3)} has changed since {listed(finished, 1)} finished."
            " Pass --redo to replace those runs, or name another --out to keep them"
        )
    for path, files in changes.items():
        if Control(RunFolder(path)).owner():
            raise InputError(f"{path} is still running, with {listed(files)} as it was before a change; stop it first")
    for path, files in changes.items():
        say(f"{path} starts over, since {listed(files)} has changed.")
    return set(changes)


def _refuse_another_study(runs: dict[Path, Config]) -> None:
    """Before anything is written, or finished cells would turn into failed ones."""
    for path, config in runs.items():
        if (folder := RunFolder(path)).manifest_file.exists():
            refuse_another_experiment(experiment_for(config, folder), folder)


def _after_tuning(design: Design, part: Design, out: Path, jobs: int, progress: Progress) -> list[Training]:
    """The tasks to report, with the options that did best. A candidate that fails is no failure of the study."""
    write_cells(
        out / TUNING, f"{design.name}, tuning", [c for trial in design.trials for c in trial.cells(out / TUNING)]
    )
    _do_all(part.trials, out / TUNING, jobs, progress)
    picks = {own.tasks[0].setting: pick(own.trials, design.tuning, out / TUNING) for own in part.parts}
    tasks = [task.picking(picks[task.setting]) for task in part.tasks]
    try:
        _refuse_another_study(_runs(tasks, out))
    except InputError as error:
        raise InputError(f"the search now picks other options; give it another `label:`. {error}") from error
    return tasks


def _do_all(tasks: list[Training], out: Path, jobs: int, progress: Progress) -> list[int]:
    codes = _in_parallel(tasks, out, jobs) if jobs > 1 and len(tasks) > 1 else _in_turn(tasks, out, progress)
    if Exit.STOPPED in codes:
        raise Stopped
    return codes


def _in_turn(tasks: list[Training], out: Path, progress: Progress) -> list[int]:
    codes: list[int] = []
    for task in tasks:
        codes.append(_do_task(task, out, progress))
        if codes[-1] == Exit.STOPPED:
            break
    return codes


def _exit_with_task(task: Training, out: Path) -> None:
    sys.exit(_do_task(task, out, quietly))


def _in_parallel(tasks: list[Training], out: Path, jobs: int) -> list[int]:
    context = multiprocessing.get_context("spawn")
    waiting = [context.Process(target=_exit_with_task, args=(task, out), daemon=True) for task in reversed(tasks)]
    running: list[multiprocessing.process.BaseProcess] = []
    codes: list[int] = []

    def stop(*_: object) -> None:
        waiting.clear()
        codes.append(Exit.STOPPED)
        for process in running:
            process.terminate()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    while waiting or running:
        while waiting and len(running) < jobs:
            running.append(waiting.pop())
            running[-1].start()
        wait([process.sentinel for process in running])
        for process in [process for process in running if process.exitcode is not None]:
            running.remove(process)
            codes.append(process.exitcode or 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return codes


def _do_task(task: Training, out: Path, progress: Progress) -> Exit:
    title, training = f"{task.setting}, seed {task.seed}", RunFolder(out / task.path(None))
    failures = []
    try:
        recorded = _as_recorded(task.training, training)
        untrained = _attempt(f"{title}: training", recorded, training, None, progress)
        for label, config in task.branches.items():
            branches = task.shares_training(label) and not _must_train_again(config, recorded)
            folder, parent = RunFolder(out / task.path(label)), training if branches else None
            failure = (
                untrained if parent and untrained else _attempt(f"{title}: {label}", config, folder, parent, progress)
            )
            failure_file(folder.path).unlink(missing_ok=True)
            if failure:
                failures.append(label)
                publish(failure_file(folder.path), failure.encode())
    except Stopped:
        return Exit.STOPPED
    audit_cells(task.cells(out))
    return Exit.FAILED if failures else Exit.FINISHED


def _as_recorded(config: Config, training: RunFolder) -> Config:
    """A training that exists is kept, though methods have been added or taken away since."""
    if not training.manifest_file.exists():
        return config
    record = training.manifest.config["traces"]["record"]
    return config.model_copy(update={"traces": config.traces.model_copy(update={"record": record})})


def _must_train_again(config: Config, training: Config) -> bool:
    """A method that was added later may need a trace that the training lacks. A direct run has a branch's bits."""
    return config.train == training.train and bool(tracing.unrecorded(Experiment(config), training.traces.record))


def _attempt(title: str, config: Config, folder: RunFolder, parent: RunFolder | None, progress: Progress) -> str | None:
    """Run one cell, and return why it failed if it did."""
    say(title)
    try:
        status = run_job(config, folder, parent, progress)
        failure = failure_of(folder, status) if status.state == "failed" else None
    except Exception as error:
        failure = str(error) if isinstance(error, InputError | RunError) else traceback.format_exc()
    else:
        if status.state == "stopped":
            raise Stopped
    if failure:
        say(f"{title} failed: {failure}", error=True)
    return failure
