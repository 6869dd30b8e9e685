"""The commands that publish releases and set up apps."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shrinkship.cli.options import FOLDER, KEY, NEW_FILE, confirm, json_option, with_client, yes_option
from shrinkship.cli.output import show, table, writing

if TYPE_CHECKING:
    from shrinkship.client import Client

_model, _release = click.argument("model"), click.argument("release", type=int)
_folder = click.option("-o", "--output", type=FOLDER, required=True, help="The folder to write.")
_signing_key = click.option(
    "--signing-key",
    type=KEY,
    multiple=True,
    required=True,
    envvar="SHRINKSHIP_SIGNING_KEY",
    show_envvar=True,
    help="The private key to sign with, as its file or its text; may be repeated.",
)
_trusted_key = click.option(
    "--trusted-key",
    type=KEY,
    multiple=True,
    required=True,
    envvar="SHRINKSHIP_TRUSTED_KEY",
    show_envvar=True,
    help="A key whose signature is accepted, private or public, as its file or its text; may be repeated.",
)


@click.command()
@click.argument("path", type=NEW_FILE, default="signing.pem")
@json_option
def keygen(path: Path, as_json: bool) -> None:
    """Make a signing key, and print its public half.

    PATH is the private key's file, by default signing.pem. An existing file is never replaced.
    """
    from shrinkship import keys

    public = keys.public_pem(keys.make_key(path))
    show({"path": str(path), "public_key": public}, as_json, public.rstrip())
    click.echo(f"The private key is in {path}. Keep it secret, and back it up.", err=True)


@click.command()
@_model
@click.argument("folder", type=click.Path(path_type=Path))
@_signing_key
@click.option("--new-contract", is_flag=True, help="Allow inputs, outputs or labels unlike the earlier releases'.")
@click.option("--new-key", is_flag=True, help="Allow keys that signed no earlier release of the contract.")
@click.option("--min-release", type=click.IntRange(0), default=0, help="Devices refuse releases below this for good.")
@click.option("--bundled", is_flag=True, help="The release ships inside an app, so keep building patches from it.")
@yes_option
@json_option
@with_client
def publish(client: "Client", model: str, folder: Path, yes: bool, as_json: bool, **options: Any) -> None:
    """Sign a saved family, and publish it as a release.

    FOLDER is what `shrinkship compress` or `Family.save` wrote. No device gets the release until `shrinkship rollout`.
    """
    from shrinkship.family import Family

    family = Family.load(folder)
    if lowest := options["min_release"]:
        confirm(f"Forbid devices that take this release ever to go back below release {lowest}?", yes)
    release = client.publish(model, family, quiet=True, **options)
    show(release.info, as_json, release.summary())


@click.command()
@json_option
@with_client
def models(client: "Client", as_json: bool) -> None:
    """List the models."""
    names = client.models()
    show(names, as_json, "\n".join(names) or "There is no model yet. `shrinkship publish` makes the first.")


@click.command()
@_model
@json_option
@with_client
def releases(client: "Client", model: str, as_json: bool) -> None:
    """List a model's releases and their variants."""
    from shrinkship_registry.display.figures import size

    found = client.releases(model)
    rows = (
        (
            release.number,
            f"{release.created:%Y-%m-%d %H:%M}",
            release.contract[:12],
            variant.signed.name,
            variant.signed.runtime,
            f"{variant.signed.metric:.4f}",
            size(sent.full_bytes),
            size(sent.patch_bytes),
        )
        for release in found
        for variant, sent in zip(release.family.variants, release.downloads, strict=True)
    )
    columns = ("release", "published (UTC)", "contract", "variant", "runtime", "metric", "full", "patch")
    show(found, as_json, table(columns, rows))


@click.command()
@_model
@_release
@_folder
@json_option
@with_client
def download(client: "Client", model: str, release: int, output: Path, as_json: bool) -> None:
    """Save a release's family, with its teacher."""
    client.download(model, release).save(output)
    show({"path": str(output)}, as_json, f"Release {release} of {model} is in {output}.")


@click.command()
@_model
@_release
@_signing_key
@_trusted_key
@json_option
@with_client
def sign_again(
    client: "Client",
    model: str,
    release: int,
    signing_key: tuple[str, ...],
    trusted_key: tuple[str, ...],
    as_json: bool,
) -> None:
    """Add a signature to a release that a trusted key signed."""
    client.sign_again(model, release, signing_key=signing_key, trusted_keys=trusted_key)
    show({"model": model, "release": release}, as_json, f"Release {release} of {model} has the new signature too.")


def _parse_releases(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> int | dict[str, int]:
    pairs = [re.fullmatch(r"(?:(.+)=)?([0-9]{1,10})", text.strip()) for text in texts]
    numbers = {pair[1] or "": int(pair[2]) for pair in pairs if pair}
    if len(numbers) < len(pairs) or ("" in numbers and len(numbers) > 1):
        raise click.BadParameter("give one number, or MODEL=N once for each model")
    return numbers.get("", numbers)


@click.command()
@click.argument("models", nargs=-1, required=True)
@_trusted_key
@click.option(
    "--release",
    multiple=True,
    callback=_parse_releases,
    metavar="[MODEL=]N",
    help="Pin this release's contract; may be repeated.  [default: the live contract]",
)
@click.option("--server", help="The URL that devices use, if it is not --url.")
@click.option("-o", "--output", type=NEW_FILE, default="-", help="The file to write.  [default: print it]")
@with_client
def device_config(
    client: "Client",
    models: tuple[str, ...],
    trusted_key: tuple[str, ...],
    release: int | dict[str, int],
    server: str | None,
    output: Path,
) -> None:
    """Write the device.json for an app."""
    import msgspec

    config = client.device_config(models, trusted_keys=trusted_key, server=server, release=release)
    for model, pin in client.pins(models, release=release).items():
        if pin.later:
            click.echo(
                f"This pins the live contract of {model}. Release {pin.later} has a newer one, and is not rolled out: "
                f"to pin that, pass --release {model}={pin.later}.",
                err=True,
            )
    with writing(output), click.open_file(output, "wb") as stream:
        stream.write(msgspec.json.format(msgspec.json.encode(config)) + b"\n")


@click.command()
@_model
@_release
@_folder
@_trusted_key
@click.option("--variant", multiple=True, help="One to include; may be repeated.  [default: each runtime's smallest]")
@json_option
@with_client
def bundle(
    client: "Client",
    model: str,
    release: int,
    output: Path,
    trusted_key: tuple[str, ...],
    variant: tuple[str, ...],
    as_json: bool,
) -> None:
    """Write a release to ship inside an app."""
    client.bundle(model, release, output, trusted_keys=trusted_key, variants=variant)
    text = f"Release {release} of {model} is in {output}. Releases published from now on get a patch from it."
    show({"path": str(output)}, as_json, text)


COMMANDS = [keygen, publish, models, releases, download, sign_again, device_config, bundle]
