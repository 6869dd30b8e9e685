"""Shifts and flips of images, and whether a teacher's outputs for an image still hold for the changed one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from shrinkship.compression.graph.network import as_tuple
from shrinkship.compression.graph.run import Forward
from shrinkship.compression.graph.work import count_work
from shrinkship.compression.outputs.agreement import MIN_LIMIT
from shrinkship.compression.outputs.parts import Part, parts_of, worst_part
from shrinkship.compression.tasks.base import Task

Augmentation = Callable[[Tensor], Tensor]
SMALLEST_CROP = 0.4  # of each side
MOST_CHANGE = 0.1  # of the first output's variance: an augmentation that changes it more does not suit the data


def find_augmentations(
    teacher: Forward, task: Task, images: Tensor, held: Sequence[Part] = ()
) -> tuple[list[Augmentation], list[Augmentation]]:
    """The augmentations that suit the data, and those among them that leave every output as it was.

    Only the latter may reuse an image's labels and cached outputs: a shift that no class notices still moves a box.
    """
    plain = as_tuple(teacher((images,)))
    unchanged_parts = [*held, *(part for part in parts_of(plain) if part.output or not task.scores_first_output)]
    suitable: list[Augmentation] = []
    invariant: list[Augmentation] = []
    for augmentation, on_every_row in ((shift, shift), (flip, _mirror)):
        changed = as_tuple(teacher((on_every_row(images),)))
        change = _relative_change(plain[0], changed[0])
        if change.mean() < MOST_CHANGE * (2 if augmentation is flip else 1):  # only half of a batch is flipped
            suitable.append(augmentation)
            # A row that changes as much as a different image would has become another class, as a mirrored b does.
            if change.max() < 1 and (
                not unchanged_parts or worst_part(unchanged_parts, changed, plain)[0] < MIN_LIMIT / 2
            ):
                invariant.append(augmentation)
    return suitable, invariant


def are_images(inputs: Sequence[Tensor]) -> bool:
    return len(inputs) == 1 and inputs[0].ndim == 4 and inputs[0].is_floating_point()


def cropped_and_mixed(images: Tensor, mirror: bool) -> Tensor:
    """Random crops at the images' own size, some of them blended. The teacher must be asked about them."""
    result = torch.empty_like(images)
    source = _as_channels_first(images)
    sizes = 1 - (1 - SMALLEST_CROP) * torch.rand(len(images), 1) * (0.7 + 0.3 * torch.rand(len(images), 2))
    places = (1 - sizes) * (2 * torch.rand(len(images), 2) - 1)
    sizes[::2, 0] *= -1 if mirror else 1
    transforms = torch.cat([torch.diag_embed(sizes), places[..., None]], 2)
    crops = F.grid_sample(source, F.affine_grid(transforms, list(source.shape), False), "bilinear", "border", False)
    shares = (torch.rand(len(images), 1, 1, 1) - 0.5).clamp(min=0)
    _as_channels_first(result).copy_(torch.lerp(crops, crops.roll(1, 0), shares))
    count_work(elements=12 * images.numel(), calls=20)
    return result


def _relative_change(plain: Tensor, changed: Tensor) -> Tensor:
    """For each row, the squared change of an output, as a share of its variance between images."""
    before, after = (each.reshape(len(each), -1).float() for each in (plain, changed))
    return (before - after).square().mean(1) / before.var(0).mean()


def _as_channels_first(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2) if images.shape[3] < min(images.shape[1], 5) else images


def shift(images: Tensor) -> Tensor:
    result = torch.empty_like(images)
    source = _as_channels_first(images)
    height, width = source.shape[2:]
    reach = max(min(height, width) // 16, 1)
    windows = F.pad(source, [reach] * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
    down, across = torch.randint(2 * reach + 1, (2, len(images)))
    _as_channels_first(result).copy_(windows[torch.arange(len(images)), :, down, across])
    return result


def flip(images: Tensor) -> Tensor:
    """Mirror every other row. Batches are shuffled, so those are a random half."""
    result = images.clone()
    result[::2] = _mirror(images[::2])
    return result


def _mirror(images: Tensor) -> Tensor:
    return images.flip(3 if _as_channels_first(images) is images else 2)
