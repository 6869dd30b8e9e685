"""The app's side: fetch the variant that suits this machine, and label a few test images with it. No torch."""

import click
import numpy as np

from shrinkship_bridge import Bridge, Model


def labels_of(model: Model) -> list[str]:
    # Not splitlines(), which also splits a label at U+0085 and the like, and so renumbers all that follow it.
    text = model.assets["labels.txt"].read_bytes().decode("utf-8-sig")
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n")


@click.command(help=__doc__)
@click.option("--count", default=10, show_default=True)
def main(count: int) -> None:
    with Bridge.from_config("device.json", cache_dir="models").model("fashion") as model:
        update = model.update()  # offline this fails quietly, and the model that is already here runs
        if update.status == "pending":
            model.reload()
        if not model.ready:
            raise click.ClickException(f"there is no model yet: {update.reason}")
        print(f"Release {model.release}, variant {model.variant}")
        names = labels_of(model)
        test = np.load("out/test.npz")
        for image, label in zip(test["inputs"][:count], test["labels"][:count], strict=True):
            [scores] = model.run(image[None])
            print(f"{names[scores.argmax()]:12}{'right' if scores.argmax() == label else f'wrong: {names[label]}'}")


if __name__ == "__main__":
    main()
