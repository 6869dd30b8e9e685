"""The pairs of model files that `patches.py` measures. Each is made on first use and kept in `build/patches/`."""

import copy
import warnings
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "build" / "patches"
LIGHT_RATE, LIGHT_IMAGES = 1e-4, 12_800
DISTILBERT = {
    "distilbert-base.onnx": "distilbert/distilbert-base-uncased",
    "distilbert-sst2.onnx": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}


def model_file(name: str) -> Path:
    FOLDER.mkdir(parents=True, exist_ok=True)
    if not (FOLDER / name).exists():
        _distilbert(name) if name in DISTILBERT else _cnns()
    return FOLDER / name


def _cnns() -> None:
    import torch

    from benchmarks import stock, workloads

    teacher, splits = workloads.load("fashion", Path())
    (x, y), (val_x, val_y) = splits.train, splits.val
    tunings = {
        "base": None,
        "light": ((x[:LIGHT_IMAGES], y[:LIGHT_IMAGES]), 1, LIGHT_RATE),
        "full": (splits.train, 1, workloads.WORKLOADS["fashion"].rate),
    }
    for name, tuning in tunings.items():
        torch.manual_seed(1)
        model = workloads.train_teacher("fashion", copy.deepcopy(teacher), *tuning) if tuning else teacher
        with torch.no_grad():
            right = torch.cat([model(part).argmax(1) for part in val_x.split(250)]) == val_y
        print(f"cnn-{name}: {right.float().mean():.1%} on the validation split", flush=True)
        stock.export(model, x[:128], FOLDER / f"cnn-{name}-int8.pte")
        if name != "full":
            stock.export(model, x[:1], FOLDER / f"cnn-{name}-fp32.pte", int8=False)


def _distilbert(name: str) -> None:
    """With the two-class head, which in the base is the random one that a fine-tune starts from."""
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from transformers import DistilBertForSequenceClassification

    torch.manual_seed(0)
    model = DistilBertForSequenceClassification.from_pretrained(DISTILBERT[name], attn_implementation="eager").eval()
    exported, partial = FOLDER / "float.onnx", FOLDER / "partial.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.ones(1, 16, dtype=torch.long),), exported, dynamo=False)
    quantize_dynamic(exported, partial, per_channel=True)
    exported.unlink()
    partial.replace(FOLDER / name)
