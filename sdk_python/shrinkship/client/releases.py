"""Publishing and fetching releases. Cryptography and NumPy load in the calls that need them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from shrinkship.client.base import Calls, model_path, release_number
from shrinkship.client.publish_result import Release
from shrinkship.client.transport import clean_url
from shrinkship_bridge.errors import InputError, TrustError
from shrinkship_bridge.protocol.config import DeviceConfig
from shrinkship_bridge.protocol.manifest import Manifest
from shrinkship_registry import meaning
from shrinkship_registry.admin.releases import (
    AppInfo,
    Draft,
    Pin,
    PinQuery,
    Plan,
    Publication,
    ReleaseInfo,
    Signatures,
    TeacherInfo,
)
from shrinkship_registry.errors import ConflictError, NotFoundError
from shrinkship_registry.records import FamilyRecord

if TYPE_CHECKING:
    from shrinkship.family import Family
    from shrinkship.keys import Keys

PUBLISH_ATTEMPTS = 5


class ReleaseCalls(Calls):
    def publish(
        self,
        model: str,
        family: Family,
        *,
        signing_key: Keys,
        new_contract: bool = False,
        new_key: bool = False,
        min_release: int = 0,
        bundled: bool = False,
        quiet: bool = False,
    ) -> Release:
        """Upload a family and sign it here, as the model's next release. No device is offered it until a rollout.

        A retry gives the same release. A family that installed apps would misread needs `new_contract`, and keys that
        signed no earlier release of the contract need `new_key`. Devices that take the release refuse any below
        `min_release` from then on. `bundled` says that it ships inside an app, so later releases get a patch from it.
        """
        from shrinkship.family import Family
        from shrinkship.keys import private_keys, public_halves
        from shrinkship_bridge.protocol import signatures

        if not isinstance(family, Family):
            raise InputError(f"give a Family, not a {type(family).__name__}; Family.load opens a saved one")
        keys = private_keys(signing_key)
        draft = Draft(family.record, new_contract, new_key, tuple(map(signatures.key_id, public_halves(keys))))
        for _ in range(PUBLISH_ATTEMPTS):
            plan = self._uploaded(model, family, draft)
            signed = signatures.sign(_as_planned(family, plan).manifest(model, plan.release, int(min_release)), keys)
            body = Publication(draft, signed, bundled)
            try:
                info = self._server.call("POST", f"{model_path(model)}/releases", ReleaseInfo, body)
            except ConflictError:  # another publisher took the number, and the number is part of what is signed
                continue
            release = Release.of(info, repeated=info.number != plan.release)
            if not quiet:
                print(release.summary())
            return release
        raise ConflictError(f"others keep publishing {model!r} at the same time; try again")

    def sign_again(self, model: str, release: int, *, signing_key: Keys, trusted_keys: Keys) -> None:
        """Add signatures to a release, for apps that trust other keys.

        One of `trusted_keys` must have signed it already. Otherwise the server could choose what gets signed.
        """
        from shrinkship.keys import private_keys
        from shrinkship_bridge.protocol import signatures

        signed, _ = self._verified_manifest(model, release, trusted_keys)
        body = Signatures(signatures.add_signatures(signed, private_keys(signing_key)))
        self._server.call("PUT", f"{model_path(model, release)}/signatures", ReleaseInfo, body)

    def bundle(
        self, model: str, release: int, folder: str | Path, *, trusted_keys: Keys, variants: Sequence[str] = ()
    ) -> None:
        """Write a release to ship inside an app, and mark it as bundled.

        Devices trust a bundle, so its signature is checked here. `variants` defaults to each runtime's smallest.
        """
        from shrinkship.client.bundle import write_bundle

        signed, _ = self._verified_manifest(model, release, trusted_keys)
        names = [variants] if isinstance(variants, str) else variants
        write_bundle(Path(folder).expanduser(), signed, names, self._server.download)
        self.mark_bundled(model, release)

    def mark_bundled(self, model: str, release: int) -> None:
        """Say that a release ships inside an app. Releases published from now on get a patch from it."""
        self._server.call("PUT", f"{model_path(model, release)}/bundled", ReleaseInfo)

    def models(self) -> list[str]:
        return list(self._server.call("GET", "app", AppInfo).contracts)

    def releases(self, model: str) -> list[ReleaseInfo]:
        return self._server.call("GET", f"{model_path(model)}/releases", list[ReleaseInfo])

    def release(self, model: str, release: int) -> ReleaseInfo:
        return self._server.call("GET", model_path(model, release), ReleaseInfo)

    def download(self, model: str, release: int) -> Family:
        """A release's whole family, with its teacher and training state. `Family.save` keeps it past this process."""
        from shrinkship.family import Family, layout
        from shrinkship.family_files import scratch_folder

        record, folder = self.release(model, release).family, scratch_folder()
        paths = {file.sha256: self._server.download(file, folder / name) for name, file in layout(record).items()}
        return Family(record, paths)

    def teachers(self) -> list[TeacherInfo]:
        return self._server.call("GET", "teachers", list[TeacherInfo])

    def download_teacher(self, teacher: TeacherInfo | str, path: str | Path) -> Path:
        """Write the weights of a teacher, or of the one with that hash, to a safetensors file."""
        sha256 = teacher if isinstance(teacher, str) else teacher.sha256
        for each in self.teachers():
            if each.sha256 == sha256:
                return self._server.download(each.record.weights, Path(path).expanduser())
        raise NotFoundError(f"there is no teacher {sha256}")

    def app_key(self) -> str:
        """What this server's devices put in their reports. It is public, and differs between servers."""
        return self._server.call("GET", "app", AppInfo).app_key

    def device_config(
        self,
        models: str | Sequence[str],
        *,
        trusted_keys: Keys,
        server: str | None = None,
        release: int | Mapping[str, int] | None = None,
    ) -> DeviceConfig:
        """What goes in `device.json`. It pins each model's live contract, or its newest if none is rolled out.

        `release` picks a release's contract instead; for several models, give a number by name. Only the public halves
        of `trusted_keys` go in. `server` is the URL for devices, if it is not this client's.
        """
        from shrinkship.keys import public_keys
        from shrinkship_bridge.protocol.signatures import key_id

        keys, url = public_keys(trusted_keys), clean_url(server or self._server.url)
        pins = self.pins(models, release=release)
        for model, pin in pins.items():
            if pin.signers and set(pin.signers).isdisjoint(map(key_id, keys)):
                raise InputError(
                    f"none of the trusted keys signed release {' or '.join(map(str, pin.releases))} of {model!r}, so "
                    "the app would get no model; trust the key that did, or add a signature with sign-again"
                )
        return DeviceConfig(url, self.app_key(), keys, {model: pin.contract for model, pin in pins.items()})

    def pins(self, models: str | Sequence[str], *, release: int | Mapping[str, int] | None = None) -> dict[str, Pin]:
        """The contracts that `device_config` pins, with the releases that an app would get."""
        names = list(dict.fromkeys([models] if isinstance(models, str) else models))
        if release is not None and not isinstance(release, Mapping):
            if len(names) != 1:
                raise InputError('say whose release it is, as release={"model": 2} (--release model=2)')
            release = {names[0]: release}
        numbers = {model: release_number(number) for model, number in (release or {}).items()}
        if stray := [model for model in numbers if model not in names]:
            raise InputError(f"a release is given for {stray[0]!r}, which is not among the models")
        return {
            model: self._server.call("GET", f"{model_path(model)}/pin", Pin, query=PinQuery(numbers.get(model)))
            for model in names
        }

    def _uploaded(self, model: str, family: Family, draft: Draft) -> Plan:
        """Labels go first, as the server must read them to accept the draft."""
        ask = partial(self._server.call, "POST", f"{model_path(model)}/drafts", Plan, draft)
        plan = ask()
        if lists := set(plan.missing).intersection(meaning.list_files(family.record).values()):
            for file in lists:
                self._server.upload(file, family.paths[file.sha256])
            plan = ask()
        for file in plan.missing:
            self._server.upload(file, family.paths[file.sha256])
        return plan

    def _verified_manifest(self, model: str, release: int, trusted_keys: Keys) -> tuple[bytes, Manifest]:
        from shrinkship.keys import public_keys
        from shrinkship_bridge.protocol import signatures

        signed = self._server.read(self.release(model, release).manifest)
        manifest = signatures.verify(signed, public_keys(trusted_keys))
        if (manifest.model, manifest.release) != (model, release):
            raise TrustError(f"the server sent the manifest of another release than {release} of {model!r}")
        return signed, manifest


def _as_planned(family: Family, plan: Plan) -> FamilyRecord:
    """The record with the meaning that the server asks for. It must not be able to choose what else is signed."""
    own = family.record
    if plan.meaning is None or plan.meaning == own.contract.meaning:
        return own
    asked = replace(own.contract, meaning=plan.meaning)
    found = meaning.meaning_of(own, lambda file: family.paths[file.sha256].read_bytes())
    if not meaning.may_sign(asked, own.contract, found):
        raise TrustError("the server asks for a signature on a contract that is not this family's")
    return replace(own, contract=asked)
