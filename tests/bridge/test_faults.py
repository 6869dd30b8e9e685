import subprocess
import sys
from pathlib import Path


def test_a_device_that_meets_any_fault_of_the_benchmark_ends_on_the_right_model():
    """Each of 18 faults twice. The benchmark runs in a process that is safe to fork from."""
    command = [sys.executable, "-m", "benchmarks.faults", "--runs", "36", "--seed", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    _, runs, struck, *_ = done.stdout.splitlines()[-1].strip("| ").split(" | ")
    assert (int(runs), int(struck) >= 28) == (36, True)
