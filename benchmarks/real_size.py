"""Public teachers of a real size, against NNCodec for bytes and stock int8 for time and memory.

python -m benchmarks.real_size --data DIR [--seeds 1 2 3] [--no-peers] [distilbert resnet18 distilgpt2]
"""

import argparse
import concurrent.futures
import multiprocessing
import resource
import statistics
import time
from pathlib import Path

import torch
from torch import nn

import shrinkship as ss
from benchmarks import nncodec_peer, stock
from benchmarks.compression import OUT
from benchmarks.public_teachers import PUBLIC_TEACHERS, Work
from shrinkship.compression.data import Split
from shrinkship.compression.quiet import quietly
from shrinkship.compression.variants.evaluate import Evaluator
from shrinkship.isolated_runtime import load_isolated


class Positional(nn.Module):
    """The teacher as its file is called: tensors by position, and the scores alone."""

    def __init__(self, work: Work, keywords: tuple[str, ...] | None) -> None:
        super().__init__()
        self.teacher, self.outputs, self.keywords = work.teacher, work.outputs, keywords

    def forward(self, first: torch.Tensor, second: torch.Tensor | None = None) -> torch.Tensor:
        inputs = dict(zip(self.keywords, (first, second), strict=True)) if self.keywords else first
        return self.outputs(self.teacher, inputs)


def on_file(family: ss.Family, work: Work, path: Path, split) -> float:
    rows = Split(split, "val").read()
    evaluator = Evaluator(family.contract, work.task, rows)
    return evaluator.score(evaluator.answers(path, rows), rows).value


def compress(name: str, data: Path, seed: int) -> Path:
    """In a process of its own, so that the peak memory is this run's."""
    torch.set_num_threads(1)
    work, started = PUBLIC_TEACHERS[name](data), time.monotonic()
    given = {"train": work.splits.train, "val": work.splits.val, "task": work.task, "seed": seed}
    family = ss.compress(
        work.teacher, **given, tiers=[ss.Tier("all", max_drop=work.max_drop)], max_minutes=work.minutes
    )
    minutes, peak = (time.monotonic() - started) / 60, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    family.save(folder := OUT / f"real-{name}-{seed}")
    [ours], floats = family.variants, 4 * sum(each.numel() for each in work.teacher.parameters())
    print(
        f"{name}, seed {seed}: {ours.download_bytes:,} B to download, a file of {ours.size_bytes:,} B; "
        f"val {ours.metric:.4f} (floor {family.record.floors['all']:.4f}), "
        f"test {on_file(family, work, ours.path, work.splits.test):.4f}; {minutes:.1f} of {work.minutes} minutes; "
        f"peak {peak / 1e9:.2f} GB for a teacher of {floats / 1e9:.2f} GB; effort {family.effort}",
        flush=True,
    )
    return folder


def timed(paths: list[Path], inputs: tuple[torch.Tensor, ...]) -> list[str]:
    """The medians of five fresh processes for each file, taken in turn."""

    def once(path: Path) -> tuple[float, float]:
        with load_isolated("executorch", path, [each[:1].numpy() for each in inputs]) as model:
            return model.timing.p50_ms, model.timing.peak_memory_bytes / 1e6

    columns = zip(*([once(path) for path in paths] for _ in range(5)), strict=True)
    return ["p50 {:.2f} ms, {:.1f} MB".format(*map(statistics.median, zip(*each, strict=True))) for each in columns]


def against_stock(name: str, work: Work, families: list[ss.Family]) -> None:
    rows = Split(work.splits.train, "train").first[:64]
    with quietly():
        first, *others = rows.inputs
        path = stock.export(
            Positional(work, rows.keywords), first, OUT / f"real-{name}-stock.pte", others=tuple(others)
        )
    theirs, *ours = timed([path, *(family.variants[0].path for family in families)], rows.inputs)
    metrics = (on_file(families[0], work, path, split) for split in (work.splits.val, work.splits.test))
    print("{}, stock int8: {}; val {:.4f}, test {:.4f}".format(name, theirs, *metrics))
    print(f"{name}, ours: {'; '.join(ours)}; the teacher has {work.metric(work.teacher, work.splits.test):.4f} on test")


def against_nncodec(name: str, work: Work, floor: float) -> None:
    best = nncodec_peer.best_setting(work, floor)
    test = work.metric(best.decoded, work.splits.test)
    print(f"{name}, NNCodec at {best.setting}: {best.size:,} B; val {best.metric:.4f}, test {test:.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PUBLIC_TEACHERS))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    OUT.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for chosen in arguments.names:
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
        ) as pool:
            folders = [pool.submit(compress, chosen, arguments.data, seed).result() for seed in arguments.seeds]
        if not arguments.no_peers:
            workload, made = PUBLIC_TEACHERS[chosen](arguments.data), list(map(ss.Family.load, folders))
            against_stock(chosen, workload, made)
            against_nncodec(chosen, workload, made[0].record.floors["all"])
