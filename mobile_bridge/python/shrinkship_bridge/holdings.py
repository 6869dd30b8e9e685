"""Which of the sets that a device holds it could run now, and why not the others. Loads and writes nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from shrinkship_bridge.cache import BUNDLE_MANIFEST, manifest_in
from shrinkship_bridge.choice import objection
from shrinkship_bridge.decisions import check_manifest
from shrinkship_bridge.errors import ShrinkshipError
from shrinkship_bridge.manifest import Manifest, SignedVariant
from shrinkship_bridge.settings import Settings
from shrinkship_bridge.state import ModelSet, State, after_manifest, lineup, needs_consent
from shrinkship_bridge.wire import File


@dataclass(frozen=True)
class Holding:
    """A set whose files are all there, and match their hashes."""

    set: ModelSet
    manifest: Manifest
    variant: SignedVariant
    path: Path
    assets: dict[str, Path]


def holdings(settings: Settings, state: State, reasons: dict[str, str]) -> Iterator[Holding]:
    """The runnable sets, best first, each checked only when it is reached. The others go into `reasons`."""
    bundled: list[ModelSet] = []
    if bundle := settings.cache.bundle:
        try:
            manifest, bundled = _bundled(settings, bundle)
            state = after_manifest(state, manifest)
        except (OSError, ShrinkshipError) as error:
            reasons["the bundled release"] = f"cannot be used: {error}"
    for held in lineup(state, settings.contract, bundled):
        found = _inspect(settings, state, held)
        if isinstance(found, Holding):
            yield found
        else:
            reasons[label(held)] = found


def label(held: ModelSet) -> str:
    return f"{held.variant} of release {held.release}"


def _inspect(settings: Settings, state: State, held: ModelSet) -> Holding | str:
    signed = settings.cache.signed_manifest(held.manifest)
    try:
        manifest = manifest_in(signed or b"")
        check_manifest(manifest, settings.model, settings.contract, held.release, min_release=0)
        [variant] = (each for each in manifest.variants if each.name == held.variant)
    except (ShrinkshipError, ValueError):
        return "has a damaged or missing manifest"
    if reason := objection(state, manifest, variant, settings.profile_for(variant), settings.clock.now()):
        return reason
    if needs_consent(state, variant):
        return f"needs the app's consent to the embedding space {variant.space}"
    path = settings.cache.find(variant.file.sha256)
    assets = {name: found for name, file in manifest.assets.items() if (found := settings.cache.find(file.sha256))}
    if path is None or len(assets) < len(manifest.assets):
        return "has a damaged or missing file"
    return Holding(held, manifest, variant, path, assets)


def _bundled(settings: Settings, folder: Path) -> tuple[Manifest, list[ModelSet]]:
    """The variants that the app ships, best metric first. The app's own signature vouches for them."""
    signed = (folder / BUNDLE_MANIFEST).read_bytes()
    manifest = manifest_in(signed)
    check_manifest(manifest, settings.model, settings.contract, manifest.release, min_release=0)
    shipped = (each for each in manifest.variants if (folder / each.file.sha256).exists())
    return manifest, [
        ModelSet(settings.contract, manifest.release, each.name, File.of_bytes(signed), bundled=True)
        for each in sorted(shipped, key=lambda each: -each.metric)
    ]
