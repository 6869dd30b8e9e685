"""What distillation and pruning in rounds each add, on the CIFAR subset, at equal epochs.

python -m benchmarks.ablation --data DIR
"""

import argparse
from pathlib import Path

import torch

import shrinkship as ss
from benchmarks import workloads
from benchmarks.compression import float_metric

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    torch.set_num_threads(1)
    teacher, splits = workloads.load("cifar", parser.parse_args().data)

    def show(what: str, student: ss.Student) -> None:
        accuracy = float_metric(student, ss.Classification(), splits.test)
        print(f"{what}: {accuracy:.4f} on test, {student.weight_count:,} weights", flush=True)

    for what, hard_weight in (("distilled", 0.3), ("labels only", 1)):
        task = ss.Classification(hard_weight=hard_weight)
        show(f"a third of the width, {what}", ss.prune(teacher, train=splits.train, task=task, amount=2 / 3, epochs=6))
    show("three rounds of 20%", ss.prune(teacher, train=splits.train, amount=0.2, rounds=3, epochs=1))
    show("one round of 50%", ss.prune(teacher, train=splits.train, amount=0.5, epochs=3))
