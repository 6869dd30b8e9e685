"""The teacher in PyTorch. `recipe.toml` calls `load`."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

WEIGHTS = Path(__file__).parent / "out" / "teacher.pt"


def build() -> nn.Module:
    layers: list[nn.Module] = [nn.Unflatten(1, (1, 28))]
    for inputs, outputs in (1, 32), (32, 64), (64, 128):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.3), nn.Linear(128 * 3 * 3, 10))


def train(images: np.ndarray, labels: np.ndarray, epochs: int) -> None:
    model, x, y = build(), torch.tensor(images), torch.tensor(labels)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for epoch in range(epochs):
        for rows in torch.randperm(len(y)).split(64):
            loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()
        print(f"Epoch {epoch + 1} of {epochs}: loss {loss.item():.3f}")
    torch.save(model.state_dict(), WEIGHTS)


def load() -> nn.Module:
    model = build()
    model.load_state_dict(torch.load(WEIGHTS))
    return model
