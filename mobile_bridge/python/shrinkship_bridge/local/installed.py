"""Which of the sets that a device holds it could run now, and why not the others. Loads and writes nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from shrinkship_bridge.errors import ShrinkshipError
from shrinkship_bridge.local.cache import BUNDLE_MANIFEST, manifest_in
from shrinkship_bridge.local.context import Settings
from shrinkship_bridge.protocol.basics import File
from shrinkship_bridge.protocol.manifest import Manifest, SignedVariant
from shrinkship_bridge.rules.releases import check_manifest
from shrinkship_bridge.rules.state import ModelSet, State, last_resorts, lineup, needs_consent, waives_consent
from shrinkship_bridge.rules.variants import misfit, objection


@dataclass(frozen=True)
class Holding:
    """A set whose files are all there, and match their hashes."""

    set: ModelSet
    manifest: Manifest
    variant: SignedVariant
    path: Path
    assets: dict[str, Path]


def holdings(settings: Settings, state: State, reasons: dict[str, str]) -> Iterator[Holding]:
    """The runnable sets, best first, each checked only when it is reached. The others go into `reasons`.

    A withdrawal does not wait for consent: a set that would void the templates comes before a withdrawn one.
    """
    leaving, later = waives_consent(state, settings.contract), []
    for held in lineup(state, settings.contract, bundled_sets(settings, reasons)):
        found = _inspect(settings, state, held, heed_blocks=True)
        if isinstance(found, str):
            reasons[label(held)] = found
        elif leaving and (held == state.active or needs_consent(state, found.variant)):
            later.append(found)
        elif held != state.active and needs_consent(state, found.variant):
            reasons[label(held)] = f"needs the app's consent to the embedding space {found.variant.space}"
        else:
            yield found
    yield from later


def held_as_last_resort(settings: Settings, state: State) -> Iterator[Holding]:
    for held in last_resorts(state, settings.contract, settings.clock.now()):
        found = _inspect(settings, state, held, heed_blocks=False)
        if isinstance(found, Holding):
            yield found


def label(held: ModelSet) -> str:
    return f"{held.variant} of release {held.release}"


def _inspect(settings: Settings, state: State, held: ModelSet, heed_blocks: bool) -> Holding | str:
    signed = settings.cache.signed_manifest(held.manifest)
    try:
        manifest = manifest_in(signed or b"")
        check_manifest(manifest, settings.model, settings.contract, held.release, min_release=0)
        [variant] = (each for each in manifest.variants if each.name == held.variant)
    except (ShrinkshipError, ValueError):
        return "has a damaged or missing manifest"
    profile, now = settings.profile_for(variant), settings.clock.now()
    if (
        reason := objection(state, manifest, variant, profile, now)
        if heed_blocks
        else misfit(manifest, variant, profile)
    ):
        return reason
    path = settings.cache.find(variant.file.sha256)
    assets = {name: found for name, file in manifest.assets.items() if (found := settings.cache.find(file.sha256))}
    if path is None or len(assets) < len(manifest.assets):
        return "has a damaged or missing file"
    return Holding(held, manifest, variant, path, assets)


def bundled_sets(settings: Settings, reasons: dict[str, str]) -> list[ModelSet]:
    """The variants that the app ships, best metric first. The app's own signature vouches for them."""
    if not (folder := settings.cache.bundle):
        return []
    try:
        signed = (folder / BUNDLE_MANIFEST).read_bytes()
        manifest = manifest_in(signed)
        check_manifest(manifest, settings.model, settings.contract, manifest.release, min_release=0)
        shipped = [each for each in manifest.variants if (folder / each.file.sha256).exists()]
    except (OSError, ShrinkshipError) as error:
        reasons["the bundled release"] = f"cannot be used: {error}"
        return []
    return [
        ModelSet(settings.contract, manifest.release, each.name, File.of_bytes(signed), bundled=True)
        for each in sorted(shipped, key=lambda each: -each.metric)
    ]
