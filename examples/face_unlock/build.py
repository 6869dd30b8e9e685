"""Train a face embedding model, compress it, and roll it out as `face`. No production model: see the README."""

from pathlib import Path

import click
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import shrinkship as ss
from shrinkship.keys import load_key

WIDTH = 128
PHOTOS_PER_PERSON = 10  # in `val`, or a few much-photographed people would make most of the matching pairs
TIERS = [ss.Tier("entry", max_drop=0.03), ss.Tier("flagship", min_ram_mb=6000, max_drop=0.01)]


def read_faces(path: Path, rows: int | None) -> list[tuple[Tensor, Tensor]]:
    """`train` and `val`, with nobody in both."""
    file = np.load(path)
    images, people, held_out = (file[name][:rows] for name in ("images", "labels", "dev_test"))
    val = np.concatenate([np.flatnonzero(people == each)[:PHOTOS_PER_PERSON] for each in np.unique(people[held_out])])
    x, y = torch.tensor(images)[:, None] / 127.5 - 1, torch.tensor(people).long()
    return [(x[~held_out], y[~held_out].unique(return_inverse=True)[1]), (x[val], y[val])]


def train_teacher(x: Tensor, y: Tensor, epochs: int) -> nn.Module:
    """Train with a cosine margin loss: each face must be nearer to its person's centre than to any other."""
    layers: list[nn.Module] = []
    for inputs, outputs in (1, 32), (32, 64), (64, 96), (96, 128):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(128 * 4 * 4, WIDTH), nn.BatchNorm1d(WIDTH))
    centres = nn.Parameter(0.01 * torch.randn(int(y.max()) + 1, WIDTH))
    optimizer = torch.optim.AdamW([*model.parameters(), centres], 2e-3, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for epoch in range(epochs):
        for rows in torch.randperm(len(y)).tensor_split(len(y) // 128 + 1):
            faces = torch.where(torch.rand(len(rows), 1, 1, 1) < 0.5, x[rows], x[rows].flip(3))
            cosines = F.normalize(model(faces)) @ F.normalize(centres).T
            loss = F.cross_entropy(24 * (cosines - 0.25 * F.one_hot(y[rows], len(centres))), y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()
        print(f"Epoch {epoch + 1} of {epochs}: loss {loss.item():.3f}")
    return model


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--data", type=click.Path(exists=True, dir_okay=False, path_type=Path), required=True)
@click.option("--url", envvar="SHRINKSHIP_URL", required=True)
@click.option("--token", envvar="SHRINKSHIP_TOKEN", required=True)
@click.option("--signing-key", envvar="SHRINKSHIP_SIGNING_KEY", required=True, help="Its file, or its text.")
@click.option("--far", default=1e-3, help="The share of strangers that may be accepted.")
@click.option("--epochs", type=click.IntRange(1), default=20)
@click.option("--minutes", default=5.0)
@click.option("--rows", type=click.IntRange(1), help="Use only this many faces, for a quick look.")
@click.option("--previous", type=int, help="The release that this one updates.")
@click.option("--seed", default=0)
def main(data: Path, url: str, token: str, signing_key: str, far: float, epochs: int, minutes: float,
         rows: int | None, previous: int | None, seed: int) -> None:  # fmt: skip
    client = ss.Client(url, token)
    load_key(signing_key)  # so that a wrong one fails before the training
    shipped = client.download("face", previous) if previous else None
    train, val = read_faces(data, rows)
    torch.manual_seed(seed)
    family = ss.compress(
        train_teacher(*train, epochs),
        train=train,
        val=val,
        task=ss.Verification(far=far),
        tiers=TIERS,
        max_minutes=minutes,
        previous=shipped,
    )
    print(family.summary())
    family.save("out")
    family.report("out/report.html")
    client.rollout("face", client.publish("face", family, signing_key=signing_key))


if __name__ == "__main__":
    main()
