"""Shifts and flips of images, and whether a teacher's outputs for an image still hold for the changed one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from shrinkship.compression.agreement import LEAST_LIMIT
from shrinkship.compression.hardware import Forward
from shrinkship.compression.network import as_tuple
from shrinkship.compression.parts import parts_of, worst_part
from shrinkship.compression.tasks import Task

Augmentation = Callable[[Tensor], Tensor]


def find_augmentations(teacher: Forward, task: Task, images: Tensor) -> tuple[list[Augmentation], list[Augmentation]]:
    """The augmentations that suit the data, and those among them that leave every output as it was.

    Only the latter may reuse an image's labels and cached outputs: a shift that no class notices still moves a box.
    """
    plain = as_tuple(teacher((images,)))
    exact = [part for part in parts_of(plain) if part.output or not task.scores_first_output]
    suitable: list[Augmentation] = []
    invariant: list[Augmentation] = []
    for augmentation in (_shift, _flip):
        changed = as_tuple(teacher((augmentation(images),)))
        if _moves_little(plain, changed):
            suitable.append(augmentation)
            if not exact or worst_part(exact, changed, plain)[0] < LEAST_LIMIT / 2:
                invariant.append(augmentation)
    return suitable, invariant


def _moves_little(plain: Sequence[Tensor], changed: Sequence[Tensor]) -> bool:
    """Does the first output move far less than it would for another image?"""
    before, after = (each[0].reshape(len(each[0]), -1).float() for each in (plain, changed))
    return bool((before - after).square().mean() < 0.1 * before.var(0).mean())


def _as_channels_first(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2) if images.shape[3] < min(images.shape[1], 5) else images


def _shift(images: Tensor) -> Tensor:
    result = torch.empty_like(images)
    source = _as_channels_first(images)
    height, width = source.shape[2:]
    reach = max(min(height, width) // 16, 1)
    windows = F.pad(source, [reach] * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
    down, across = torch.randint(2 * reach + 1, (2, len(images)))
    _as_channels_first(result).copy_(windows[torch.arange(len(images)), :, down, across])
    return result


def _flip(images: Tensor) -> Tensor:
    """Batches are shuffled, so every other row is a random half."""
    result = images.clone()
    _as_channels_first(result)[::2] = _as_channels_first(images)[::2].flip(3)
    return result
