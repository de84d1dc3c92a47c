"""A run that release 0.2.0 stored in format 2, with two clients a rank. Never regenerate or edit the fixture."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from released.test_first_release import COMMANDS, HERE, PORTABLE
from support import ENVIRONMENT, hashes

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
