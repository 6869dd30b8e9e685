"""Takes architectures with unusual blocks through every stage, with random weights and small inputs.

    python -m benchmarks.architectures [NAME ...]

It shows that each stage works on them, and says nothing about accuracy.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional as F

import shrinkship as ss
from shrinkship.compression.data import Split
from shrinkship.compression.export import write_model
from shrinkship.compression.export.contract import as_calls, contract_of
from shrinkship.compression.graph.cost import Costs
from shrinkship.compression.student import Student, network_of
from shrinkship.compression.techniques.architectures import STUDENTS, derive
from shrinkship.compression.techniques.pruning import prune_to_cost
from shrinkship.isolated_runtime import load_isolated

ROWS, CLASSES = 64, 10

Case = tuple[nn.Module, object, ss.Task]


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.top, self.middle, self.bottom = self.block(1, 24), self.block(24, 48), self.block(48, 48)
        self.widen = nn.ConvTranspose2d(48, 24, 2, 2)
        self.up_middle, self.up_top, self.head = self.block(96, 48), self.block(48, 24), nn.Conv2d(24, 1, 1)

    @staticmethod
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.LeakyReLU())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        top = self.top(x)
        middle = self.middle(F.max_pool2d(top, 2))
        bottom = F.interpolate(self.bottom(F.max_pool2d(middle, 2)), scale_factor=2, mode="bilinear")
        middle = self.up_middle(torch.cat([middle, bottom], 1))
        return self.head(self.up_top(torch.cat([top, self.widen(middle)], 1)))


class Overlap(ss.Task):
    name = "IoU"

    def metric(self, outputs: torch.Tensor, labels: torch.Tensor) -> float:
        return float(((outputs > 0) & labels).sum() / ((outputs > 0) | labels).sum())


def classifier(model: nn.Module, *shape: int) -> Case:
    inputs = torch.randn(ROWS, *shape)
    for module in model.modules():  # so that one batch sets the statistics, as training would have
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.momentum = 1
    model.train()(inputs)
    return model, (inputs, torch.randint(CLASSES, (ROWS,))), ss.Classification()


def from_timm(name: str, **options: object) -> Case:
    return classifier(timm.create_model(name, num_classes=CLASSES, **options), 3, 64, 64)


def bert() -> Case:
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
    config = transformers.BertConfig(vocab_size=500, num_labels=CLASSES, initializer_range=0.1, **sizes)
    data = {
        "input_ids": torch.randint(500, (ROWS, 12)),
        "attention_mask": (torch.arange(12) < torch.randint(4, 13, (ROWS, 1))).long(),
        "labels": torch.randint(CLASSES, (ROWS,)),
    }
    return transformers.BertForSequenceClassification(config), data, ss.Classification()


def audio() -> Case:
    model = nn.Sequential(
        nn.Conv1d(2, 32, 9, 2), nn.BatchNorm1d(32), nn.ReLU(), nn.MaxPool1d(2),
        nn.Conv1d(32, 64, 3, padding="same", dilation=2), nn.GLU(1),
        nn.Conv1d(32, 64, 3), nn.GroupNorm(4, 64), nn.PReLU(64),
        nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, CLASSES),
    )  # fmt: skip
    return classifier(model, 2, 128)


def unet() -> Case:
    images = torch.randn(ROWS, 1, 16, 16)
    return UNet(), (images, images > 0), Overlap()


CASES: dict[str, Callable[[], Case]] = {
    "mobilenetv3": lambda: from_timm("mobilenetv3_small_050"),
    "convnext": lambda: from_timm("convnext_atto", depths=(1, 1, 2, 1), ls_init_value=0.5),
    "vit": lambda: from_timm("vit_tiny_patch16_224", img_size=64, depth=2),
    "densenet": lambda: classifier(torchvision.models.DenseNet(16, (2, 3), 32, num_classes=CLASSES), 3, 32, 32),
    "shufflenet": lambda: classifier(
        torchvision.models.ShuffleNetV2([2, 2, 2], [24, 48, 96, 192, 256], CLASSES), 3, 64, 64
    ),
    "regnet": lambda: from_timm("regnety_002"),
    "bert": bert,
    "audio": audio,
    "unet": unet,
}


def run(name: str, folder: Path) -> str:
    torch.manual_seed(0)
    model, data, task = CASES[name]()
    rows = Split(data, "train").read()
    teacher = network_of(model, rows, task)
    derived = {kind: student for kind in STUDENTS if (student := derive(teacher, rows.inputs, kind))}
    cost = float(Costs.of(teacher, teacher.shapes(rows[:2].inputs)).overall())
    for start in (*derived.values(), teacher):
        pruned = Student(prune_to_cost(start, rows.inputs, cost / 3), rows)
        student = ss.distill(Student(teacher, rows), pruned, train=data, task=task, epochs=2)
    network = ss.quantize(student, train=data, task=task).network
    contract = contract_of(network, rows[:1].inputs, rows.keywords, [{} for _ in rows.inputs], task)
    path, inputs = folder / f"{name}.pte", list(as_calls(contract, rows.inputs))
    delegated = write_model(network, contract, rows.inputs, path).delegated
    with load_isolated("executorch", path, inputs[0]) as file:
        got = np.concatenate([outputs[0] for outputs in file.run(inputs)])
    agreement = np.corrcoef(got.ravel(), student(*rows.inputs).numpy().ravel())[0, 1]
    return (
        f"| {name} | {', '.join(derived) or 'none'} | {teacher.parameters:,} | {student.weight_count:,} "
        f"| {network.quantization} | {delegated:.0%} | {agreement:.3f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    chosen = parser.parse_args().names
    print("| Model | Derived students | Weights | After pruning | Precision | Delegated | Correlation with float |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        for each in chosen:
            print(run(each, Path(scratch)), flush=True)
