"""The app's side of face unlock, with no torch. A row of the data file stands in for the camera.

There is no liveness check: a photograph of the owner unlocks it.
"""

import json
from pathlib import Path

import click
import numpy as np

from shrinkship_bridge import Bridge, Model

TEMPLATE = Path("template.json")  # a real app keeps this in the system's key store

data_option = click.option("--data", type=click.Path(exists=True, dir_okay=False), required=True)


def embed(model: Model, data: str, row: int) -> np.ndarray:
    if not model.ready:
        raise click.ClickException("there is no model yet; run update first")
    [[embedding]] = model.run(np.load(data)["images"][row][None, None] / 127.5 - 1)
    return embedding / np.linalg.norm(embedding)


@click.group(help=__doc__)
@click.pass_context
def main(context: click.Context) -> None:
    context.obj = context.with_resource(Bridge.from_config("device.json", cache_dir="models").model("face"))


@main.command()
@click.pass_obj
def update(model: Model) -> None:
    """Fetch the model. One that cannot match the enrolled face waits for the owner's consent."""
    result = model.update()
    if result.status == "needs_consent" and result.space:
        if TEMPLATE.exists() and not click.confirm("With the new model you must enrol again. Install it?"):
            print(f"Staying on release {model.release}.")
            return
        model.accept_space(result.space)
        result = model.update()
    if result.status == "pending":
        model.reload()
    if result.status in ("failed", "unavailable"):
        raise click.ClickException(result.reason)
    print(f"Release {model.release}, variant {model.variant}, space {model.space}.")


@main.command()
@click.argument("row", type=int)
@data_option
@click.pass_obj
def enrol(model: Model, row: int, data: str) -> None:
    """Make the face in ROW the owner's. One photo, since the threshold was calibrated on pairs of single photos."""
    TEMPLATE.write_text(json.dumps({"embedding": embed(model, data, row).tolist(), "space": model.space}))
    print(f"Enrolled in space {model.space}.")


@main.command()
@click.argument("row", type=int)
@data_option
@click.pass_obj
def check(model: Model, row: int, data: str) -> None:
    """Unlock if the face in ROW is the owner's. The exit status is 0 only then."""
    if not TEMPLATE.exists():
        raise click.ClickException("nobody is enrolled")
    template, probe = json.loads(TEMPLATE.read_text()), embed(model, data, row)
    threshold = model.threshold_for(template["space"])
    if threshold is None:
        raise click.ClickException("the model has changed: unlock with the passcode, and enrol again")
    similarity = float(probe @ template["embedding"])
    unlocked = similarity >= threshold
    print(f"{'Unlocked' if unlocked else 'Locked'}: similarity {similarity:.3f}, threshold {threshold:.3f}.")
    raise SystemExit(0 if unlocked else 1)


if __name__ == "__main__":
    main()
