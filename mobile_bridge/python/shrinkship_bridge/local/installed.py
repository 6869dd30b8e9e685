"""Which of the sets that a device holds it could run now, and why not the others. Loads and writes nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from shrinkship_bridge.errors import ShrinkshipError
from shrinkship_bridge.local.cache import BUNDLE_MANIFEST
from shrinkship_bridge.local.context import ModelContext
from shrinkship_bridge.protocol.basics import File
from shrinkship_bridge.protocol.manifest import Manifest, SignedVariant, manifest_in
from shrinkship_bridge.rules.releases import check_manifest
from shrinkship_bridge.rules.state import ModelSet, State, crash_retries, needs_consent, run_order, waives_consent
from shrinkship_bridge.rules.variants import why_not_try, why_unfit


@dataclass(frozen=True)
class Installed:
    """A set whose files are all there, and match their hashes."""

    set: ModelSet
    manifest: Manifest
    variant: SignedVariant
    path: Path
    assets: dict[str, Path]


def installed_sets(context: ModelContext, state: State, reasons: dict[str, str]) -> Iterator[Installed]:
    """The runnable sets, best first, each checked only when it is reached. The others go into `reasons`.

    A withdrawal does not wait for consent: a set that would void the templates comes before a withdrawn one.
    """
    leaving, later = waives_consent(state, context.contract), []
    for held in run_order(state, context.contract, bundled_sets(context, reasons)):
        found = _inspect(context, state, held, heed_blocks=True)
        if isinstance(found, str):
            reasons[label(held)] = found
        elif leaving and (held == state.active or needs_consent(state, found.variant)):
            later.append(found)
        elif held != state.active and needs_consent(state, found.variant):
            reasons[label(held)] = f"needs the app's consent to the embedding space {found.variant.space}"
        else:
            yield found
    yield from later


def installed_to_retry(context: ModelContext, state: State) -> Iterator[Installed]:
    for held in crash_retries(state, context.contract, context.clock.now()):
        found = _inspect(context, state, held, heed_blocks=False)
        if isinstance(found, Installed):
            yield found


def label(held: ModelSet) -> str:
    return f"{held.variant} of release {held.release}"


def _inspect(context: ModelContext, state: State, held: ModelSet, heed_blocks: bool) -> Installed | str:
    signed = context.cache.signed_manifest(held.manifest)
    try:
        manifest = manifest_in(signed or b"")
        check_manifest(manifest, context.model, context.contract, held.release, min_release=0)
        [variant] = (each for each in manifest.variants if each.name == held.variant)
    except (ShrinkshipError, ValueError):
        return "has a damaged or missing manifest"
    profile, now = context.profile_for(variant), context.clock.now()
    if (
        reason := why_not_try(state, manifest, variant, profile, now)
        if heed_blocks
        else why_unfit(manifest, variant, profile)
    ):
        return reason
    path = context.cache.find(variant.file.sha256)
    assets = {name: found for name, file in manifest.assets.items() if (found := context.cache.find(file.sha256))}
    if path is None or len(assets) < len(manifest.assets):
        return "has a damaged or missing file"
    return Installed(held, manifest, variant, path, assets)


def bundled_sets(context: ModelContext, reasons: dict[str, str]) -> list[ModelSet]:
    """The variants that the app ships, best metric first. The app's own signature vouches for them."""
    if not (folder := context.cache.bundle):
        return []
    try:
        signed = (folder / BUNDLE_MANIFEST).read_bytes()
        manifest = manifest_in(signed)
        check_manifest(manifest, context.model, context.contract, manifest.release, min_release=0)
        shipped = [each for each in manifest.variants if (folder / each.file.sha256).exists()]
    except (OSError, ShrinkshipError) as error:
        reasons["the bundled release"] = f"cannot be used: {error}"
        return []
    return [
        ModelSet(context.contract, manifest.release, each.name, File.of_bytes(signed), bundled=True)
        for each in sorted(shipped, key=lambda each: -each.metric)
    ]
