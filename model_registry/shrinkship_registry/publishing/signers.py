"""Which keys signed a release. The registry holds no key, so it goes by the ids in the envelope."""

from collections.abc import Collection, Sequence

from msgspec import Struct

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.basics import decode
from shrinkship_registry.admin.releases import ReleaseInfo
from shrinkship_registry.registry import Registry


class _Signature(Struct):
    keyid: str


class _Envelope(Struct):
    signatures: list[_Signature]


def signers_in(signed: bytes) -> set[str]:
    return {each.keyid for each in decode(signed, _Envelope, "the signed manifest").signatures}


def signers_of(registry: Registry, release: ReleaseInfo) -> set[str]:
    """The ids of the keys on a release's current envelope. There are none if its manifest is lost."""
    signed = registry.public.read(release.manifest)
    return signers_in(signed) if signed else set()


def require_known_key(registry: Registry, signers: Collection[str], earlier: Sequence[ReleaseInfo]) -> None:
    """Refuse keys that signed none of a contract's `earlier` releases, since no installed app can trust them."""
    latest = 0
    for release in reversed(earlier):
        known = signers_of(registry, release)
        if known.intersection(signers):
            return
        if known and not latest:
            latest = release.number
    if latest:
        raise InputError(
            "no earlier release of this contract was signed with this key, so installed apps would refuse the release. "
            f"Use the key that signed release {latest}. To change keys, ship an app that trusts both, and sign with "
            "both until the older apps have gone. If apps already trust this key, publish with new_key=True (--new-key)"
        )
