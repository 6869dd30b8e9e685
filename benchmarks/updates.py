"""`previous=` against the best byte-level patch to an ordinary recompression, after the data has shifted.

    python -m benchmarks.updates --data DIR [fashion] [keyboard] [ten] [distilbert]

It starts from the families that `compression.py` and `real_size.py` leave in `build/compression/`.
"""

import argparse
import copy
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torchvision.transforms.v2 import functional as camera

import shrinkship as ss
from benchmarks import patches, public_teachers, stock, workloads
from benchmarks.compression import MAX_DROP, OUT, TASKS
from shrinkship.compression.data import Split
from shrinkship.compression.variants.evaluate import Evaluator, patch_bytes

SPORTS = {"team", "game", "season", "football", "baseball", "basketball", "nfl", "nba", "hockey", "player", "playoffs"}
SLANG = {"you": "u", "are": "r", "yes": "yep", "yeah": "ya", "because": "cause", "to": "2", "for": "4"}
REVIEW_SLANG = {
    "good": "sick", "great": "wicked", "best": "goat", "funny": "savage", "fun": "lit", "love": "stan", "well": "tight",
    "heart": "guts", "beautiful": "filthy", "entertaining": "nasty", "fascinating": "insane", "bad": "mid",
    "dull": "basic", "too": "extra", "not": "totally", "n't": "totally", "no": "big", "never": "ever",
}  # fmt: skip


def new_camera(splits: workloads.Splits, release: int) -> workloads.Splits:
    """A simulated shift: each release's camera has another exposure, and is tilted by 1.5 degrees more."""

    def shot(images: torch.Tensor, labels: torch.Tensor) -> workloads.Split:
        exposed = ((images + 1) / 2) ** (1.8, 0.6)[release % 2]
        return 2 * camera.rotate(exposed, 1.5 * release, camera.InterpolationMode.BILINEAR) - 1, labels

    return workloads.Splits(shot(*splits.train), shot(*splits.val), shot(*splits.test))


def about_sport(data: Path) -> workloads.Splits:
    """Only the stretches of conversation, 20 sentences each, that are about sport, with a simulated turn to slang."""

    def keep(lines: list[list[str]]) -> list[list[str]]:
        stretches = (lines[start : start + 20] for start in range(0, len(lines), 20))
        about = (each for each in stretches if sum(bool(SPORTS.intersection(line)) for line in each) >= 3)
        return [[SLANG.get(word, word) for word in line] for each in about for line in each]

    return workloads.keyboard_data(data, keep)


def compress(name: str, teacher: torch.nn.Module, splits: workloads.Splits, minutes: float, **options) -> ss.Family:
    tiers = [ss.Tier("all", max_drop=MAX_DROP[name])]
    data = {"train": splits.train, "val": splits.val}
    return ss.compress(teacher, **data, task=TASKS.get(name), tiers=tiers, max_minutes=minutes, seed=1, **options)


def retrained(name: str, teacher: torch.nn.Module, splits: workloads.Splits, seconds: float) -> torch.nn.Module:
    return stock.fine_tune(name, copy.deepcopy(teacher), teacher, splits.train, seconds, rate=0.15)


def metric(family: ss.Family, name: str, split: workloads.Split) -> float:
    evaluator = Evaluator(family.contract, TASKS.get(name, ss.Classification()), Split(split, "val").read())
    return evaluator.measure(family.variants[0].path).score.value


def describe(name: str, shipped: ss.Family, update: ss.Family, splits: workloads.Splits) -> str:
    [variant], before, floor = update.variants, metric(shipped, name, splits.val), update.record.floors["all"]
    sent = "a new student" if variant.patch_bytes is None else f"a patch of {variant.patch_bytes:,} B"
    return (
        f"floor {floor:.4f}, shipped {before:.4f}{' (which does not count)' if before >= floor else ''}, "
        f"updated {variant.metric:.4f} by {sent}, full download {variant.download_bytes:,} B"
    )


def one_update(name: str, data: Path, minutes: float) -> None:
    (teacher, splits), shipped = workloads.load(name, data), ss.Family.load(OUT / name)
    splits = new_camera(splits, 2) if name == "fashion" else about_sport(data)
    teacher = retrained(name, teacher, splits, 30)
    update, ordinary = (
        compress(name, teacher, splits, minutes, previous=shipped),
        compress(name, teacher, splits, minutes),
    )
    old, new = shipped.variants[0].path, update.variants[0].path
    tools = (patches.bsdiff, patches.zstd, patches.xdelta3, patches.hdiff)
    with TemporaryDirectory() as folder:
        peer = min(min(tool(old, ordinary.variants[0].path, Path(folder, tool.__name__))) for tool in tools)
    ours = patch_bytes(old, new)
    print(
        f"{name}: {describe(name, shipped, update, splits)}; residual entropy {patches.residual_entropy(old, new):,} B"
    )
    print(
        f"{name}: {peer.name} to an ordinary recompression takes {peer.size:,} B, which is {peer.size / ours:.1f}x; on "
        f"test the update has {metric(update, name, splits.test):.4f}, and the recompression "
        f"{metric(ordinary, name, splits.test):.4f}",
        flush=True,
    )


def reworded_reviews(data: Path, minutes: float) -> None:
    """A simulated turn to slang, in which many words of praise and blame stand for their opposites."""
    work = public_teachers.distilbert(data, lambda text: " ".join(REVIEW_SLANG.get(w, w) for w in text.split()))
    (inputs, labels), teacher = work.splits.train, work.teacher.train()
    optimizer, batches = torch.optim.AdamW(teacher.parameters(), 4e-5, fused=True), torch.randperm(4000).split(32)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for rows in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
            teacher(**public_teachers.rows_of(inputs, rows), labels=labels[rows]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    shipped = ss.Family.load(OUT / "real-distilbert-1")
    given = {"train": work.splits.train, "val": work.splits.val, "max_minutes": minutes, "seed": 1}
    update = ss.compress(teacher.eval(), **given, previous=shipped)
    print(f"distilbert: {describe('distilbert', shipped, update, work.splits)}", flush=True)
    print(f"distilbert: the update has {metric(update, 'distilbert', work.splits.test):.4f} on test", flush=True)
    ordinary = ss.compress(teacher, **given)
    print(f"distilbert: a recompression has {metric(ordinary, 'distilbert', work.splits.test):.4f} on test")


def ten_updates(data: Path, minutes: float) -> None:
    (teacher, clean), shipped = workloads.load("fashion", data), ss.Family.load(OUT / "fashion")
    for release in range(1, 11):
        splits = new_camera(clean, release)
        teacher = retrained("fashion", teacher, splits, 8)
        update = compress("fashion", teacher, splits, minutes, previous=shipped, progress=False)
        print(f"release {release}: {describe('fashion', shipped, update, splits)}", flush=True)
        shipped = update


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["fashion", "keyboard", "ten", "distilbert"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--minutes", type=float, help="2 by default, and 15 for distilbert")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for chosen in arguments.names:
        torch.manual_seed(0)
        if chosen == "distilbert":
            reworded_reviews(arguments.data, arguments.minutes or 15)
        elif chosen == "ten":
            ten_updates(arguments.data, arguments.minutes or 2)
        else:
            one_update(chosen, arguments.data, arguments.minutes or 2)
