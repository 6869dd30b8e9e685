"""`ss.compress` against the stock recipe: same teacher, same floor, same time, scored on a test split.

python -m benchmarks.compression --data DIR [--minutes 3] [fashion cifar faces keyboard digits resnet18]
"""

import argparse
import statistics
from pathlib import Path

import torch
from torch import nn

import shrinkship as ss
from benchmarks import stock, workloads
from shrinkship.compression.data import Split
from shrinkship.compression.quiet import quietly
from shrinkship.compression.variants.evaluate import Evaluator
from shrinkship.isolated_runtime import load_isolated

OUT = Path(__file__).parent.parent / "build" / "compression"
MAX_DROP = {"fashion": 0.01, "cifar": 0.02, "faces": 0.03, "keyboard": 0.01, "digits": 0.01, "resnet18": 0.01}
TASKS = {"faces": ss.Verification(far=1e-3), "keyboard": ss.NextWord(top_k=3)}
PEER_RATIOS = 4


class Empty(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x[..., :1].flatten()[:1]


@torch.no_grad()
def float_metric(model: nn.Module, task: ss.Task, split: workloads.Split) -> float:
    return task.metric(torch.cat([task.answer(model(rows)) for rows in split[0].split(256)]), split[1])


def peer(name: str, teacher: nn.Module, splits: workloads.Splits, val: Evaluator, floor: float, seconds: float):
    """Bisects the pruning ratio, with an equal share of the time for each try. Its exports are not timed."""
    low, high, tuned = 0.0, 1.0, {0.0: teacher}
    for _ in range(PEER_RATIOS):
        ratio = (low + high) / 2
        pruned = stock.prune(teacher, splits.train[0][:2], ratio)
        model = stock.fine_tune(name, pruned, teacher, splits.train, seconds / PEER_RATIOS)
        metric = float_metric(model, val.task, splits.val)
        print(f"peer, ratio {ratio}: {metric:.4f}", flush=True)
        if metric >= floor:
            low, tuned[ratio] = ratio, model
        else:
            high = ratio
    for ratio in sorted(tuned, reverse=True):
        with quietly():
            path = stock.export(tuned[ratio], splits.train[0][:128], OUT / f"{name}-peer.pte")
        if val.measure(path).score.value >= floor:
            break
    return path, ratio


def p50_us(paths: list[Path], row: torch.Tensor) -> list[float]:
    """The median of five fresh processes for each file, taken in turn."""

    def once(path: Path) -> float:
        with load_isolated("executorch", path, [row.numpy()]) as model:
            return model.timing.p50_ms * 1000

    return [
        statistics.median(column) for column in zip(*([once(path) for path in paths] for _ in range(5)), strict=True)
    ]


def compare(name: str, data: Path, minutes: float, seed: int) -> str:
    teacher, splits = workloads.load(name, data)
    task, row = TASKS.get(name, ss.Classification()), splits.test[0][:1].clone()
    tiers = [ss.Tier("all", max_drop=MAX_DROP[name])]
    family = ss.compress(
        teacher, train=splits.train, val=splits.val, task=task, tiers=tiers, max_minutes=minutes, seed=seed
    )
    family.save(OUT / name)
    [ours] = family.variants
    val, test = (Evaluator(family.contract, task, Split(each, "val").read()) for each in (splits.val, splits.test))
    line = f"{name}: teacher {float_metric(teacher, task, splits.test):.4f} on test; "
    line += f"ours {test.measure(ours.path).score.value:.4f}, {ours.download_bytes:,} B to download"
    if name == "resnet18":
        with quietly():
            whole = stock.export(teacher, row, OUT / "resnet18-fp32.pte", int8=False).stat().st_size
        return f"{line}, a file of {ours.size_bytes:,} B against {whole:,} B in fp32: {whole / ours.size_bytes:.0f}x"
    torch.manual_seed(seed)
    path, ratio = peer(name, teacher, splits, val, family.record.floors["all"], 60 * minutes)
    with quietly():
        empty = stock.export(Empty(), row, OUT / f"{name}-empty.pte", int8=False)
    ours_us, peer_us, empty_us = p50_us([ours.path, path, empty], row)
    ours_us, peer_us, peer_bytes = ours_us - empty_us, peer_us - empty_us, stock.download_bytes(path)
    return (
        f"{line}, {ours_us:.1f} us; peer at ratio {ratio} {test.measure(path).score.value:.4f}, {peer_bytes:,} B, "
        f"{peer_us:.1f} us; {peer_bytes / ours.download_bytes:.1f}x fewer bytes, {peer_us / ours_us:.1f}x lower p50 "
        f"(an empty call takes {empty_us:.1f} us)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MAX_DROP))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    OUT.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for chosen in arguments.names:
        print(compare(chosen, arguments.data, arguments.minutes, arguments.seed), flush=True)
