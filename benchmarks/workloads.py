"""The data splits and teachers that the compression and update benchmarks share.

    python -m benchmarks.workloads --data DIR [NAME ...]

trains the named teachers and keeps them in `build/teachers/`.
"""

import argparse
import collections
import gzip
import io
import re
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.io import wavfile
from torch import nn
from torch.nn import functional as F

TEACHERS = Path(__file__).parent.parent / "build" / "teachers"
FASHION = Path("/usr/share/datasets/fashion-mnist")
WINDOW, WORDS = 8, 8000

Split = tuple[torch.Tensor, torch.Tensor]


@dataclass
class Splits:
    train: Split
    val: Split
    test: Split


def _hold_out(train: Split, count: int, test: Split) -> Splits:
    order = torch.randperm(len(train[0]), generator=torch.Generator().manual_seed(0))
    rest, val = order[count:], order[:count]
    return Splits((train[0][rest], train[1][rest]), (train[0][val], train[1][val]), test)


def _pixels(images: np.ndarray) -> torch.Tensor:
    return torch.tensor(images, dtype=torch.float32) / 127.5 - 1


def fashion_data(_: Path) -> Splits:
    def read(part: str) -> Split:
        images = gzip.decompress((FASHION / f"{part}-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress((FASHION / f"{part}-labels-idx1-ubyte.gz").read_bytes())
        x = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 1, 28, 28)
        return _pixels(x), torch.tensor(np.frombuffer(labels, np.uint8, offset=8)).long()

    return _hold_out(read("train"), 5000, read("t10k"))


def cifar_data(data: Path) -> Splits:
    file = np.load(data / "cifar10_subset.npz")

    def read(part: str) -> Split:
        x = _pixels(file[f"x_{part}"]).permute(0, 3, 1, 2).contiguous()
        return x, torch.tensor(file[f"y_{part}"]).long()

    return _hold_out(read("train"), 2000, read("test"))


def faces_data(data: Path) -> Splits:
    """Nobody appears in two splits: the official test people are halved by identity."""
    file = np.load(data / "lfw_64_grey.npz")
    x, y = _pixels(file["images"])[:, None], torch.tensor(file["labels"]).long()
    held = torch.tensor(file["dev_test"])
    # A few people have hundreds of photographs and would make up most of the matching pairs.
    seen: collections.Counter[int] = collections.Counter()
    early = torch.tensor([seen.update([person]) or seen[person] <= 10 for person in y.tolist()])
    val, test = held & early & (y % 2 == 0), held & early & (y % 2 == 1)
    return Splits((x[~held], y[~held].unique(return_inverse=True)[1]), (x[val], y[val]), (x[test], y[test]))


def sentences(path: Path) -> list[list[str]]:
    return [re.findall(r"[a-z0-9']+", line.lower()) for line in path.read_text("utf-8").splitlines()]


def keyboard_data(data: Path, keep=list) -> Splits:
    """Windows of the last 8 words (0 pads, 1 is unknown), for each next word in the vocabulary."""
    lines = sentences(data / "conversation_train.txt")
    train, test = lines[:-4000], sentences(data / "conversation_test.txt")
    common = collections.Counter(word for line in train for word in line).most_common(WORDS - 2)
    ids = {word: index + 2 for index, (word, _) in enumerate(common)}

    def windows(part: list[list[str]]) -> Split:
        flat = [token for line in part for token in [0] * WINDOW + [ids.get(word, 1) for word in line]]
        rows = torch.tensor(flat).unfold(0, WINDOW + 1, 1)
        rows = rows[rows[:, -1] > 1]
        return rows[:, :-1].contiguous(), rows[:, -1].contiguous()

    return Splits(windows(keep(train)), windows(keep(lines[-4000:])), windows(keep(test)[:6000]))


def digits_data(data: Path) -> Splits:
    """The first second of each recording, as 40 log-mel bands by 98 frames. Takes 0 to 4 are the test split."""
    with zipfile.ZipFile(data / "spoken_digits.zip") as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".wav"))
        sounds = [torch.tensor(wavfile.read(io.BytesIO(archive.read(name)))[1] / 2**15).float() for name in names]
    seconds = torch.stack([F.pad(sound, (0, 8000 - len(sound))) for sound in sounds])
    power = torch.stft(seconds, 200, 80, window=torch.hann_window(200), center=False, return_complex=True).abs() ** 2
    mels = 2595 * (1 + torch.linspace(0, 4000, 101) / 700).log10()
    centres, width = torch.linspace(0, mels[-1], 42)[1:-1, None], mels[-1] / 41
    x = ((1 - (mels - centres).abs() / width).clamp(min=0) @ power + 1e-6).log() / 5 + 2
    y, take = (torch.tensor([int(Path(name).stem.split("_")[at]) for name in names]) for at in (0, 2))
    return _hold_out((x[take > 4], y[take > 4]), 600, (x[take < 5], y[take < 5]))


def _conv(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*_conv(width, width), *_conv(width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.body(x)


class KeyboardGRU(nn.Module):
    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, WORDS)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.1)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.gru(self.embed(tokens))[0][:, -1])


def fashion_model() -> nn.Module:
    return nn.Sequential(
        *_conv(1, 32), *_conv(32, 32), nn.MaxPool2d(2),
        *_conv(32, 64), *_conv(64, 64), nn.MaxPool2d(2),
        *_conv(64, 128), *_conv(128, 128),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10),
    )  # fmt: skip


def cifar_model() -> nn.Module:
    return nn.Sequential(
        *_conv(3, 32), *_conv(32, 64), nn.MaxPool2d(2), Residual(64),
        *_conv(64, 128), nn.MaxPool2d(2), *_conv(128, 192), nn.MaxPool2d(2), Residual(192),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(192, 10),
    )  # fmt: skip


def faces_model() -> nn.Module:
    return nn.Sequential(
        *_conv(1, 32, 2), *_conv(32, 64, 2), Residual(64),
        *_conv(64, 128, 2), Residual(128), *_conv(128, 128, 2),
        nn.Flatten(), nn.Dropout(0.2), nn.Linear(128 * 16, 128), nn.BatchNorm1d(128),
    )  # fmt: skip


class TemporalBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.skip = nn.Sequential(nn.Conv1d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm1d(outputs))
        self.body = nn.Sequential(
            nn.Conv1d(inputs, outputs, 9, 2, 4, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(),
            nn.Conv1d(outputs, outputs, 9, 1, 4, bias=False), nn.BatchNorm1d(outputs),
        )  # fmt: skip

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.skip(x) + self.body(x)).relu()


def digits_model() -> nn.Module:
    """A temporal-convolution ResNet, as keyword spotters use."""
    return nn.Sequential(
        nn.Conv1d(40, 48, 3, padding=1), TemporalBlock(48, 64), TemporalBlock(64, 96), TemporalBlock(96, 128),
        nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, 10),
    )  # fmt: skip


def resnet18_model(pretrained: bool = False) -> nn.Module:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=pretrained, in_chans=1, num_classes=10)


def flip_and_shift(x: torch.Tensor, reach: int) -> torch.Tensor:
    x = torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x, x.flip(3))
    views = F.pad(x, [reach] * 4, mode="replicate").unfold(2, x.shape[2], 1).unfold(3, x.shape[3], 1)
    rows, columns = torch.randint(2 * reach + 1, (2, len(x)))
    return views[torch.arange(len(x)), :, rows, columns]


@dataclass
class Workload:
    data: object
    model: object
    epochs: int
    batch: int
    rate: float
    shift: int = 0


WORKLOADS = {
    "fashion": Workload(fashion_data, fashion_model, 12, 128, 4e-3, shift=1),
    "cifar": Workload(cifar_data, cifar_model, 24, 128, 4e-3, shift=3),
    "faces": Workload(faces_data, faces_model, 30, 128, 3e-3, shift=3),
    "keyboard": Workload(keyboard_data, KeyboardGRU, 2, 1024, 6e-3),
    "digits": Workload(digits_data, digits_model, 30, 64, 3e-3),
    "resnet18": Workload(fashion_data, resnet18_model, 6, 256, 3e-3, shift=1),
}


class CosFace(nn.Module):
    """The margin loss that face models are trained with."""

    def __init__(self, people: int, width: int = 128) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.randn(people, width) * 0.01)

    def forward(self, embeddings: torch.Tensor, people: torch.Tensor) -> torch.Tensor:
        cosines = F.normalize(embeddings) @ F.normalize(self.centres).T
        return F.cross_entropy(24 * (cosines - 0.25 * F.one_hot(people, len(self.centres))), people)


def train_teacher(name: str, model: nn.Module, train: Split, epochs: int, rate: float) -> nn.Module:
    """One cycle of AdamW, annealed to zero, with flips and shifts for images."""
    work, (x, y) = WORKLOADS[name], train
    loss = CosFace(int(y.max()) + 1) if name == "faces" else nn.CrossEntropyLoss()
    model.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW([*model.parameters(), *loss.parameters()], rate, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=epochs * (len(x) // work.batch))
    for epoch in range(epochs):
        started, order = time.monotonic(), torch.randperm(len(x))
        for rows in order[: len(x) // work.batch * work.batch].split(work.batch):
            batch = x[rows]
            if work.shift:
                batch = flip_and_shift(batch, work.shift).contiguous(memory_format=torch.channels_last)
            with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
                outputs = model(batch)
            value = loss(outputs.float(), y[rows])
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
            schedule.step()
        print(f"{name}: epoch {epoch + 1}, loss {value.item():.3f}, {time.monotonic() - started:.0f} s", flush=True)
    return model.to(memory_format=torch.contiguous_format).eval()


def load(name: str, data: Path) -> tuple[nn.Module, Splits]:
    """The workload's teacher, trained on first use, and its splits."""
    work, path = WORKLOADS[name], TEACHERS / f"{name}.pt"
    splits = work.data(data)
    if not path.exists():
        torch.manual_seed(0)
        fresh = resnet18_model(pretrained=True) if name == "resnet18" else work.model()
        TEACHERS.mkdir(parents=True, exist_ok=True)
        torch.save(train_teacher(name, fresh, splits.train, work.epochs, work.rate).state_dict(), path)
    model = work.model()
    model.load_state_dict(torch.load(path))
    return model.eval(), splits


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    for chosen in arguments.names:
        load(chosen, arguments.data)
