"""Shifts and flips of images, and whether a teacher's outputs for an image still hold for the changed one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from shrinkship.compression.graph.network import as_tuple
from shrinkship.compression.graph.run import Forward
from shrinkship.compression.outputs.agreement import MIN_LIMIT
from shrinkship.compression.outputs.parts import Part, parts_of, worst_part
from shrinkship.compression.tasks.base import Task

Augmentation = Callable[[Tensor], Tensor]


def find_augmentations(
    teacher: Forward, task: Task, images: Tensor, held: Sequence[Part] = ()
) -> tuple[list[Augmentation], list[Augmentation]]:
    """The augmentations that suit the data, and those among them that leave every output as it was.

    Only the latter may reuse an image's labels and cached outputs: a shift that no class notices still moves a box.
    """
    plain = as_tuple(teacher((images,)))
    exact = [*held, *(part for part in parts_of(plain) if part.output or not task.scores_first_output)]
    suitable: list[Augmentation] = []
    invariant: list[Augmentation] = []
    for augmentation, of_every_row in ((_shift, _shift), (_flip, _mirror)):
        changed = as_tuple(teacher((of_every_row(images),)))
        moves = _moves(plain[0], changed[0])
        if moves.mean() < (0.2 if augmentation is _flip else 0.1):  # only half of a batch is flipped
            suitable.append(augmentation)
            # A few rows that move as far as another image would are a class whose mirror image is another class.
            if moves.max() < 1 and (not exact or worst_part(exact, changed, plain)[0] < MIN_LIMIT / 2):
                invariant.append(augmentation)
    return suitable, invariant


def _moves(plain: Tensor, changed: Tensor) -> Tensor:
    """For each row, the squared change of an output, as a share of its variance between images."""
    before, after = (each.reshape(len(each), -1).float() for each in (plain, changed))
    return (before - after).square().mean(1) / before.var(0).mean()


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
    result[::2] = _mirror(images[::2])
    return result


def _mirror(images: Tensor) -> Tensor:
    return images.flip(3 if _as_channels_first(images) is images else 2)
