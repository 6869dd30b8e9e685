"""ResNet-50 in int8 with no training, against ExecuTorch's stock export.

python -m benchmarks.pretrained --data DIR
"""

import argparse
from pathlib import Path

import numpy as np
import timm
import torch

import shrinkship as ss
from benchmarks import stock
from benchmarks.compression import OUT
from shrinkship.compression.quiet import quietly
from shrinkship.isolated_runtime import load_isolated


@torch.no_grad()
def resnet50(data: Path) -> str:
    """The images are CIFAR's, enlarged. Being blurred and not ImageNet's, they often leave the model unsure."""
    teacher, file = timm.create_model("resnet50.a1_in1k", pretrained=True).eval(), np.load(data / "cifar10_subset.npz")

    def images(pixels: np.ndarray) -> torch.Tensor:
        mean, spread = (torch.tensor(teacher.default_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
        large = torch.nn.functional.interpolate(torch.tensor(pixels).permute(0, 3, 1, 2) / 255, 224, mode="bicubic")
        return ((large - mean) / spread).contiguous()

    calibration, test = images(file["x_train"][::250]), images(file["x_test"][::10])
    path = ss.export(ss.quantize(teacher, train=(calibration, torch.zeros(len(calibration)))), OUT / "resnet50.pte")
    with quietly():
        whole = stock.export(teacher, test, OUT / "resnet50-fp32.pte", int8=False).stat().st_size
        peer = stock.export(teacher, calibration, OUT / "resnet50-peer.pte")
    theirs = torch.cat([teacher(rows) for rows in test.split(8)]).argmax(1, keepdim=True).numpy()

    def agreement(file: Path) -> str:
        with load_isolated("executorch", file, [test[:1].numpy()]) as model:
            scores = np.concatenate([outputs[0] for outputs in model.run([[row.numpy()] for row in test.split(1)])])
        same = np.argsort(-scores, kind="stable")[:, :5] == theirs
        return f"first for {same[:, 0].mean():.1%}, and in the top five for {same.any(1).mean():.1%}"

    return (
        f"resnet50: {path.stat().st_size:,} B from {whole:,} B; on {len(test)} images fp32's top class is "
        f"{agreement(path)}; in the stock export it is {agreement(peer)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    OUT.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    print(resnet50(arguments.data))
