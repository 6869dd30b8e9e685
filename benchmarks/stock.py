"""The peer: one-shot Torch-Pruning, a fine-tune, and ExecuTorch's stock int8 export. It uses none of Shrinkship."""

import copy
import lzma
import subprocess
import time
from pathlib import Path

import torch
import torch_pruning
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from benchmarks.workloads import WORKLOADS, CosFace, KeyboardGRU, Split, flip_and_shift


def prune(teacher: nn.Module, example: torch.Tensor, ratio: float) -> nn.Module:
    if isinstance(teacher, KeyboardGRU):
        return _prune_gru(teacher, ratio)
    model = copy.deepcopy(teacher)
    head = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    importance = torch_pruning.importance.GroupMagnitudeImportance(p=2)
    torch_pruning.pruner.BasePruner(model, example, importance, pruning_ratio=ratio, ignored_layers=[head]).step()
    return model


@torch.no_grad()
def _prune_gru(teacher: KeyboardGRU, ratio: float) -> KeyboardGRU:
    """Torch-Pruning has no rule for a GRU, so this does by hand what it does for an LSTM: drop the smallest units."""
    width = teacher.gru.hidden_size
    size = teacher.embed.weight.square().sum(0) + teacher.gru.weight_hh_l0.square().sum(0)
    kept = size.topk(round(width * (1 - ratio))).indices
    gates, model = torch.cat([kept + gate * width for gate in range(3)]), KeyboardGRU(len(kept))
    model.embed.weight.copy_(teacher.embed.weight[:, kept])
    model.head.bias.copy_(teacher.head.bias)
    for name, weight in teacher.gru.named_parameters():
        getattr(model.gru, name).copy_(weight[gates][:, kept] if weight.ndim == 2 else weight[gates])
    return model


def fine_tune(
    name: str, model: nn.Module, teacher: nn.Module, train: Split, seconds: float, rate: float = 1
) -> nn.Module:
    """With the loss, augmentation, optimiser and fast number formats that trained the teacher."""
    work, (x, y), loss = WORKLOADS[name], train, nn.CrossEntropyLoss()
    if name == "faces":
        loss = CosFace(int(y.max()) + 1)
        with torch.no_grad():  # start each person's centre where the teacher has it
            centres = torch.zeros_like(loss.centres).index_add(
                0, y, torch.cat([teacher(part) for part in x.split(256)])
            )
            loss.centres.copy_(nn.functional.normalize(centres))
    model.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW([*model.parameters(), *loss.parameters()], weight_decay=0.05, fused=True)
    started = time.monotonic()
    while True:
        for rows in torch.randperm(len(x))[: len(x) // work.batch * work.batch].split(work.batch):
            if (done := (time.monotonic() - started) / seconds) >= 1:
                return model.to(memory_format=torch.contiguous_format).eval()
            optimizer.param_groups[0]["lr"] = rate * work.rate * min(done / 0.1, (1 - done) / 0.9)
            batch = x[rows]
            if work.shift:
                batch = flip_and_shift(batch, work.shift).contiguous(memory_format=torch.channels_last)
            with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
                outputs = model(batch)
            optimizer.zero_grad()
            loss(outputs.float(), y[rows]).backward()
            optimizer.step()


def export(model: nn.Module, rows: torch.Tensor, path: Path, int8: bool = True, others: tuple = ()) -> Path:
    """Per-channel int8: static and calibrated on `rows`, or dynamic for a model that takes tokens.

    `others` are the same rows of its further inputs.
    """
    example = tuple(each[:1].clone() for each in (rows, *others))
    if int8:
        config = get_symmetric_quantization_config(is_per_channel=True, is_dynamic=not rows.is_floating_point())
        prepared = prepare_pt2e(torch.export.export(model, example).module(), XNNPACKQuantizer().set_global(config))
        with torch.no_grad():
            for row in zip(*(each.split(1) for each in (rows, *others)), strict=True):
                prepared(*row)
        model = convert_pt2e(prepared)
    lowered = to_edge_transform_and_lower(torch.export.export(model, example), partitioner=[XnnpackPartitioner()])
    path.write_bytes(lowered.to_executorch().buffer)
    return path


def download_bytes(path: Path) -> int:
    """The better of xz and zstd, at their strongest."""
    zstd = subprocess.run(["zstd", "--ultra", "-22", "--long", "-c", path], capture_output=True, check=True).stdout
    return min(len(zstd), len(lzma.compress(path.read_bytes(), preset=9 | lzma.PRESET_EXTREME)))
