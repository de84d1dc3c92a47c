"""A large history-free trace is stored once, however many checkpoints have it."""

import h5py
import pytest
from results.stewards import forget, places_of, verified
from support import command, hashes, stored

import mpiunlearn
from mpiunlearn.store import trace_files

TALLY = {"model": {"name": "linear"}, "unlearning": {"method": "tally"}, "checkpoints": {"every": 1, "keep": 99}}


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(trace_files, "LARGE", 1000)


@pytest.fixture
def hashed(monkeypatch):
    calls, digest_of = [], trace_files.digest_of
    monkeypatch.setattr(trace_files, "digest_of", lambda arrays: calls.append(1) or digest_of(arrays))
    return calls


def copies(run):
    """How many files of traces the checkpoints name, and how many are on disk."""
    paths = list(run.path.glob("checkpoints/*/traces/*"))
    return len(paths), len({path.stat().st_ino for path in paths})


def test_an_unchanged_tally_is_written_and_hashed_once_and_checked_once_at_a_resume(run, hashed):
    result = run(TALLY)
    names, on_disk = copies(result)
    assert (names >= 16, on_disk, len(hashed)) == (True, 4, 4)
    resumed = run(TALLY, rounds=6, out=result.path)
    assert (copies(resumed), len(hashed)) == ((names + 8, 4), 8)
    assert hashes(resumed) == hashes(run(TALLY, rounds=6))


def test_a_purge_removes_the_tallies_that_a_request_has_superseded(run):
    result = run(TALLY)
    old = [stored(result, client)["traces/tally/sums"].tobytes() for client in range(3)]
    forget(result, "--client", "0")
    forget(result, "--class", "3", "--client", "1")
    assert [bool(places_of(result, sums)) for sums in old] == [False, False, True]
    assert (copies(result), verified(result)) == ((3, 3), 1)


def change(path):
    with h5py.File(path, "r+") as file:
        file["traces/tally/sums"][0] += 1


@pytest.mark.parametrize("harm", [change, lambda path: path.write_bytes(b"x"), lambda path: path.unlink()])
def test_damage_to_a_tally_is_found_and_mended(run, config_file, harm):
    result = run(TALLY)
    before, path = hashes(result), max(result.path.glob("checkpoints/*/traces/tally.0002.h5"))
    harm(path)
    outcome = command("verify", result.path)
    assert (outcome.exit_code, str(path) in outcome.output) == (1, True)
    assert command("run", config_file(TALLY), "--out", result.path).exit_code == 0
    assert (hashes(mpiunlearn.open_run(result.path)), verified(result)) == (before, 0)
