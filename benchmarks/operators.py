"""Takes each common layer and tensor function through every stage and both exporters, against eager PyTorch.

    python -m benchmarks.operators [NAME ...] [--steps STEP ...]

It prints each step that does not pass, and exits with 1 if any of them gave a wrong result or a raw error.
"""

import argparse
import collections
import functools
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

import shrinkship as ss
from tests.compression.layers import LAYERS, build
from tests.compression.specimens import Lambda, error, run_file

ROWS, UNSEEN = 256, 32
TRAINING = {"distill": 0.9, "prune": 0.9}  # the weights are random, so this only shows that a student is sane
FILES = {"fp32.pte": 1e-3, "fp32.onnx": 1e-3, "int8.pte": 0.1, "int8.onnx": 0.1}
OTHER_FILES = {"fp16.pte": 0.02, "fp16.onnx": 0.02, "dynamic.pte": 0.1, "dynamic.onnx": 0.1}
LIMITS = TRAINING | FILES | OTHER_FILES
TOGETHER = 12  # layers in one file, since most of a small export's time is fixed


class Match(ss.Task):
    name = "negative error"

    def loss(self, student: torch.Tensor, teacher: torch.Tensor, labels: torch.Tensor | None) -> torch.Tensor:
        return (student - teacher).square().mean()


@functools.cache
def captured(*names: str) -> tuple[nn.Module, dict[str, Any], list[torch.Tensor], Sequence[torch.Tensor]]:
    """The layers side by side as a float student, its data, other rows, and what eager PyTorch gives for those."""
    models, inputs = nn.ModuleList(), []
    for name in names:
        torch.manual_seed(0)
        model, shape = build(name)
        models.append(model)
        inputs.append(torch.randn(ROWS + UNSEEN, *shape))
    model = Lambda(lambda m, *given: tuple(each(x) for each, x in zip(m.models, given, strict=True)), models=models)
    unseen = [each[ROWS:] for each in inputs]
    options = {"train": (tuple(each[:ROWS] for each in inputs), torch.zeros(ROWS)), "task": Match()}
    return ss.quantize(model, precision="fp32", **options), options, unseen, model(*unseen)


def errors(names: Sequence[str], step: str, folder: Path) -> list[float]:
    """For each layer, how far the step's result is from eager PyTorch on rows that the step has not seen."""
    model, options, unseen, expected = captured(*names)
    if step == "distill":
        got = [ss.distill(model, epochs=1, **options)(*unseen)]
    elif step == "prune":
        got = [ss.prune(model, amount=0.25, **options)(*unseen)]
    else:
        student = ss.quantize(model, precision=step.partition(".")[0], **options)
        got = run_file(ss.export(student, folder / step), *unseen)
    return list(map(error, got, expected))


def outcomes(names: Sequence[str], step: str, folder: Path) -> dict[str, tuple[str, str]]:
    """A verdict and its detail for each layer. If several fail together, they are tried in halves."""
    try:
        found = zip(names, errors(names, step, folder), strict=True)
        return {name: ("pass" if each <= LIMITS[step] else "WRONG", f"{each:.2g}") for name, each in found}
    except Exception as failure:
        if len(names) == 1:
            verdict = "refused" if isinstance(failure, ss.ShrinkshipError) else "RAW ERROR"
            return {names[0]: (verdict, " ".join(str(failure).split()))}
    half = len(names) // 2
    return outcomes(names[:half], step, folder) | outcomes(names[half:], step, folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(LAYERS))
    parser.add_argument("--steps", nargs="+", choices=list(LIMITS), default=[*TRAINING, *FILES])
    options = parser.parse_args()
    counts = {step: collections.Counter[str]() for step in options.steps}
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for step in options.steps:
            size = 1 if step in TRAINING else TOGETHER
            for start in range(0, len(options.names), size):
                for name, (verdict, detail) in outcomes(
                    options.names[start : start + size], step, Path(folder)
                ).items():
                    counts[step][verdict] += 1
                    if verdict != "pass":
                        print(f"{name}, {step}: {verdict}: {detail}", flush=True)
    print("\n| Step | Passed | Refused | Wrong, or a raw error |\n|---|---|---|---|")
    faults = {step: count["WRONG"] + count["RAW ERROR"] for step, count in counts.items()}
    for step, count in counts.items():
        print(f"| {step} | {count['pass']} | {count['refused']} | {faults[step]} |")
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
