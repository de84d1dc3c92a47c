"""A client that was unlearned after a crash comes back, by an event that a resume or a branch adds."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PACED, command, cut_back, hashes, leave, status_when

import mpiunlearn
from mpiunlearn.common.errors import InputError
from mpiunlearn.protocol.events import EventType
from mpiunlearn.results.run import Run
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.requests import Asked, put_on_record
from mpiunlearn.store.stored import stored_experiment

UNLEARN = {"failures.on_crash": "unlearn", "checkpoints": {"every": 1, "keep": 99}}


def back(round, client=1, rounds=6):
    return UNLEARN | {"rounds": rounds, "events": [leave(round, client, "rejoin")]}


@pytest.fixture
def died(run, tmp_path):
    """The folder of a run that was cut short after two rounds, with client 1's death on record."""

    def make(config=UNLEARN):
        out = cut_back(run(config), 2, tmp_path / "died")
        put_on_record(RunFolder(out), Asked(cause=EventType.CRASH, client=1, serial=0))
        return out

    return make


def test_a_resume_or_a_branch_gives_the_bits_of_a_scripted_leave_and_rejoin(run, died, base, tmp_path):
    def scripted(round):
        return hashes(run(rounds=6, events=[leave(2, 1), leave(round, 1, "rejoin")]))

    out = run(UNLEARN, out=died()).path
    assert hashes(run(back(3), start_from=out)) == scripted(3)
    allowed = mpiunlearn.run(base, tmp_path / "allowed", back(4), start_from=out, allow_return=True, quiet=True)
    assert hashes(run(back(4), out=out)) == hashes(allowed) == scripted(4)
    assert command("verify", out).exit_code == 0
    assert set(hashes(run(back(4, rounds=7), out=out))) == {0, 1, 2, 3}


def test_a_rejoin_can_be_added_before_the_death_is_served(run, died):
    assert hashes(run(back(2), out=died())) == hashes(run(rounds=6, events=[leave(2, 1), leave(2, 1, "rejoin")]))


def test_a_client_that_the_script_killed_can_rejoin_in_a_later_launch(run):
    events = [leave(1, 1, "kill")]
    out = run(events=events).path
    assert set(hashes(run(rounds=5, events=[*events, leave(4, 1, "rejoin")], out=out))) == {0, 1, 2, 3}


def test_a_rejoin_that_cannot_happen_is_refused(run, died):
    out = run(UNLEARN, out=died()).path
    before = (out / "run.json").read_bytes()
    for config, where, words in [
        (back(3), {"out": out}, "round 4 or later"),
        (back(4, rounds=4), {"out": out}, "raise rounds"),
        (back(4, client=2), {"out": out}, "client 2 has not crashed"),
        (back(4, client=2), {"start_from": out}, "follows a crash of client 2"),
        (back(4) | {"unlearning.method": "retrain"}, {"start_from": out}, "needs no rejoin"),
        (back(4), {}, "in a new run"),
    ]:
        with pytest.raises(InputError, match=words):
            run(config, **where)
    assert (out / "run.json").read_bytes() == before


@pytest.mark.parametrize("crashes", [False, True])
def test_a_client_that_asked_to_be_forgotten_does_not_rejoin(run, died, crashes):
    out = died() if crashes else run(UNLEARN).path
    put_on_record(RunFolder(out), Asked(cause=EventType.LEAVE, client=1, serial=0))
    assert 1 not in hashes(run(UNLEARN, out=out))
    for where in ({"out": out}, {"start_from": out}):
        with pytest.raises(InputError, match="was asked to forget client 1"):
            run(back(4), **where)


def test_it_returns_after_a_purge_without_what_was_forgotten_and_can_be_asked_again(run, died, digits):
    out = run(UNLEARN, out=died()).path
    assert command("forget", out, "--class", 3).exit_code in (0, 3)
    own = digits["y_train"][digits["client_train"] == 1]
    assert run(back(4), out=out).status["clients"][1]["samples"] == np.sum(own != 3)
    assert command("forget", out, "--client", 1, "--class", 4).exit_code in (0, 3)
    assert Run(out).status["clients"][1]["samples"] == np.sum(~np.isin(own, [3, 4]))
    assert command("verify", out).exit_code == 0


def test_a_client_whose_class_has_left_the_model_is_refused(run, died, digits, tmp_path):
    x, y, owners = digits["x_train"], digits["y_train"], digits["client_train"]
    np.savez(tmp_path / "own.npz", x_train=x, y_train=np.where(owners == 1, y, y % 9), client_train=owners)
    config = UNLEARN | {"data.path": tmp_path / "own.npz"}
    out = died(config)
    for _ in ("before the death is served", "and after"):
        with pytest.raises(InputError, match="brings the class 9"):
            run(config | back(4), out=out)
        run(config, out=out)


@pytest.mark.failure
def test_a_killed_rank_comes_back_as_the_closing_message_says(config_file, tmp_path):
    out, config = tmp_path / "out", config_file(PACED | {"failures.on_crash": "unlearn", "rounds": 20})

    def kill():
        os.kill(status_when(out, lambda status: status["round"] > 0)["clients"][1]["pid"], signal.SIGKILL)

    with ThreadPoolExecutor() as pool:
        pool.submit(kill)
        said = " ".join(command("run", config, "--out", out).output.split())
    event = "{round: 20, client: 1, action: rejoin}"
    assert f"add {event} to the end of `events`" in said
    assert "To bring" not in command("run", config, f"events=[{event}]", "rounds=22", "--out", out).output
    status = Run(out).status
    assert [(c["state"], c["rank"]) for c in status["clients"]] == [("active", rank) for rank in range(4)]
    assert (status["round"], status["clients"][1]["life"]) == (22, 1)


def test_a_site_returns_by_name_and_without_a_record_that_was_erased(clinics, tmp_path):
    first = clinics()
    out, config, rounds = first.path, tmp_path / "a" / "config.yaml", first.config["rounds"]
    east = next(client for client in first.status["clients"] if client["name"] == "east")
    experiment = stored_experiment(RunFolder(out))
    (tmp_path / "ids.txt").write_text(str(experiment.shard(east["id"])["id"][0]))
    assert command("forget", out, "--ids", tmp_path / "ids.txt").exit_code == 0
    put_on_record(RunFolder(out), Asked(cause=EventType.CRASH, client=east["id"], serial=0))
    mpiunlearn.run(config, out, {"rounds": rounds + 1}, quiet=True)
    more = {"rounds": rounds + 2, "events": [leave(rounds + 1, "east", "rejoin")]}
    after = mpiunlearn.run(config, out, more, quiet=True).status["clients"][east["id"]]
    assert (after["state"], after["samples"]) == ("active", east["samples"] - 1)
    assert command("verify", out).exit_code == 0
