"""A run that release 0.2.0 stored in format 2, with two clients a rank. Never regenerate or edit the fixture."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from released.test_first_release import COMMANDS, HERE, PORTABLE
from results.stewards import forget, places_of, verified
from support import ENVIRONMENT, command, hashes

import mpiunlearn

RESUMED = "e421d82983e802100322c3eacf274b07c01500780a14b55557d9dc07f098d6b5"


def test_a_format_2_run_opens_verifies_reports_and_resumes_to_the_releases_bits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(HERE / "format-2-run.tar.xz")
    run = mpiunlearn.open_run("packed")
    assert {file.name for file in Path("packed").glob("checkpoints/*/*.h5")} == {"rank-0000.h5", "rank-0001.h5"}
    assert run.requests[["id", "exact"]].values.tolist() == [["leave-3-0", True], ["forget-0-1000", True]]
    assert set(run.metrics.query("metric == 'loss' and phase == 'train'").client) == {0, 1, 2, 3}
    assert run.model(1)[-1].weight.shape == (2, 4)
    runpy.run_path(str(HERE / "manual/make_sites.py"))
    Path("west.csv").unlink()
    lines = ["verify packed", "report packed", "run clinics.yaml rounds=6 transport=memory --out packed"]
    line = [sys.executable, "-c", COMMANDS, *lines]
    done = subprocess.run(line, env=ENVIRONMENT | PORTABLE, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.count("Only mpiunlearn 0.2.0")) == (0, 2), done.stdout + done.stderr
    assert hashes(mpiunlearn.open_run("packed"))[0] == RESUMED


def test_a_purge_takes_ids_and_digests_out_of_a_format_2_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(HERE / "format-2-run.tar.xz")
    runpy.run_path(str(HERE / "manual/make_sites.py"))
    run = mpiunlearn.open_run("packed")
    first, last = run.receipts
    assert len(places_of(run, *last["ids"])) > 3
    forget(run, "--purge")
    assert places_of(run, *last["ids"]) == {"receipts/forget-0-1000.html", "excluded/client-0000.json"}
    assert places_of(run, *first["models"].values()) == set()
    assert (run.receipts[1]["ids"], run.requests.outcome.tolist()) == (last["ids"], ["served"] * 2)
    assert command("verify", "packed").exit_code == 0
    assert command("run", "clinics.yaml", "rounds=6", "transport=memory", "--out", "packed").exit_code == 0
    forget(run, "--client", "1")
    assert (verified(run), places_of(run, *last["models"].values())) == (1, set())
