import subprocess
import sys
from pathlib import Path


def test_a_process_that_is_killed_or_gets_bad_replies_or_a_full_disk_ends_on_a_whole_model():
    """Each of seven faults from each of three starts. The benchmark runs in a process that is safe to fork from."""
    command = [sys.executable, "-m", "benchmarks.faults", "--runs", "21", "--seed", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    _, runs, struck, *_ = done.stdout.splitlines()[-1].strip("| ").split(" | ")
    assert (int(runs), int(struck) >= 15) == (21, True)
