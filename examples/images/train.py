"""Train a teacher on Fashion-MNIST, and write it and the three splits to `out/`, where the recipes look."""

import gzip
from importlib import import_module
from pathlib import Path

import click
import numpy as np

OUT = Path(__file__).parent / "out"


def read(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)
    return pixels / np.float32(255), np.frombuffer(labels, np.uint8, offset=8).astype(np.int64)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--data", type=click.Path(exists=True, file_okay=False, path_type=Path), required=True)
@click.option("--framework", type=click.Choice(["pytorch", "keras"]), default="pytorch")
@click.option("--epochs", type=click.IntRange(1), default=6)
@click.option("--rows", type=click.IntRange(100), help="Use only this many images of each file, for a quick look.")
def main(data: Path, framework: str, epochs: int, rows: int | None) -> None:
    images, labels = (each[:rows] for each in read(data, "train"))
    val_rows = len(labels) // 10
    splits = {
        "train": (images[val_rows:], labels[val_rows:]),
        "val": (images[:val_rows], labels[:val_rows]),
        "test": tuple(each[:rows] for each in read(data, "t10k")),
    }
    OUT.mkdir(exist_ok=True)
    for name, (x, y) in splits.items():
        np.savez(OUT / f"{name}.npz", inputs=x, labels=y)
    import_module(f"{framework}_teacher").train(*splits["train"], epochs)


if __name__ == "__main__":
    main()
