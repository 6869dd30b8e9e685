"""Runs the output check of a device's trial on saved families. It needs no torch, so it runs on another CPU as it is.

python -m benchmarks.trial_elsewhere build/trial/*-family
"""

import sys
from pathlib import Path

import msgspec

from shrinkship_bridge import runtimes
from shrinkship_bridge.runtimes.sample import matches, probe_inputs, sample_inputs
from shrinkship_registry.records import FamilyRecord


def verdicts(folder: Path):
    record = msgspec.json.decode((folder / "family.json").read_bytes(), type=FamilyRecord)
    for signed in (each.signed for each in record.variants):
        [path] = folder.glob(f"variants/*-{signed.file.sha256[:12]}.*")
        sample, engine = signed.sample, runtimes.load(signed.runtime, path)
        probed = (probe_inputs(record.contract, each, sample.ranges) for each in sample.probes)
        calls = [engine(each) for each in (sample_inputs(record.contract, sample.seed), *probed)]
        used = max(
            abs(2 * calls[bound.call][check.output].item(bound.index) - bound.low - bound.high)
            / (bound.high - bound.low)
            for check in sample.checks
            for bound in check.bounds
        )
        verdict = "passed" if matches(sample, calls[0], calls[1:]) else "FAILED"
        yield f"{signed.name}: {verdict}; its furthest value is {used:.0%} of the way to a bound"


if __name__ == "__main__":
    for name in sys.argv[1:]:
        for line in verdicts(Path(name)):
            print(line, flush=True)
