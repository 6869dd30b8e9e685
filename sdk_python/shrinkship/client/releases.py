"""Publishing and fetching releases. Cryptography and NumPy load in the calls that need them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from shrinkship.client.base import ClientBase, model_path, release_number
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


class ReleaseCalls(ClientBase):
    """The methods of `Client` that publish and download releases, and set up apps."""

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
        """Sign a family on this machine and upload it, as the model's next release. This needs the publisher role.

        No device is offered the release until `rollout`. The key is never sent, and only the files that the server
        lacks are. It is safe to retry: the same family gives the same release.

        Args:
            model: The model's name. Its first release creates it.
            family: What `compress`, `Family.load` or `Family.from_files` returned.
            signing_key: A private key, as the path of its file or as its text, or a list of them.
            new_contract: Allow inputs, outputs or labels that fit no earlier release. Installed apps would misread such
                a family, so it gets rollouts of its own, for apps that pin its contract.
            new_key: Allow keys that signed no earlier release of the contract. Only apps that trust one get the
                release.
            min_release: Devices that take this release refuse any below this number from then on, even in a rollback.
            bundled: The release ships inside an app, so later releases always get a patch from it.
            quiet: Do not print the release's summary.

        Returns:
            The release's number, with the server's record of it as `info`.

        Raises:
            InputError: A key is not valid, a file has changed since the family was made, or the family needs
                `new_contract` or `new_key`.
            ConflictError: Other publishers took the next number on every attempt.
            TrustError: The server asked for a signature on a contract that is not this family's.
        """
        from shrinkship.family import Family
        from shrinkship.keys import private_keys, public_halves
        from shrinkship_bridge.protocol import signatures

        if not isinstance(family, Family):
            raise InputError(f"give a Family, not a {type(family).__name__}; Family.load opens a saved one")
        keys = private_keys(signing_key)
        draft = Draft(family.record, new_contract, new_key, tuple(map(signatures.key_id, public_halves(keys))))
        for _ in range(PUBLISH_ATTEMPTS):
            plan = self._upload_missing(model, family, draft)
            signed = signatures.sign(
                _record_to_sign(family, plan).manifest(model, plan.release, int(min_release)), keys
            )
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
        """Add signatures to a release, for apps that trust other keys. This needs the publisher role.

        Args:
            model: The model's name.
            release: The release's number.
            signing_key: The private key to add, as the path of its file or as its text, or a list of them.
            trusted_keys: Private or public keys, of which one must have signed the release already. Without that check,
                the server could choose what gets signed.

        Raises:
            TrustError: None of `trusted_keys` signed the release.
        """
        from shrinkship.keys import private_keys
        from shrinkship_bridge.protocol import signatures

        signed, _ = self._verified_manifest(model, release, trusted_keys)
        body = Signatures(signatures.add_signatures(signed, private_keys(signing_key)))
        self._server.call("PUT", f"{model_path(model, release)}/signatures", ReleaseInfo, body)

    def bundle(
        self, model: str, release: int, folder: str | Path, *, trusted_keys: Keys, variants: Sequence[str] = ()
    ) -> None:
        """Write a release to a folder to ship inside an app, and call `mark_bundled`. This needs the publisher role.

        Args:
            model: The model's name.
            release: The release's number.
            folder: Where to write it. An earlier bundle of the model there is replaced.
            trusted_keys: Private or public keys, of which one must have signed the release. Devices trust a bundle, so
                its signature is checked here.
            variants: The names of the variants to include. The default is the smallest for each runtime that meets some
                tier's floor.

        Raises:
            TrustError: None of `trusted_keys` signed the release, or a file does not match its hash.
            InputError: The release has no such variant, or `folder` holds another model's bundle.
        """
        from shrinkship.client.bundle import write_bundle

        signed, _ = self._verified_manifest(model, release, trusted_keys)
        names = [variants] if isinstance(variants, str) else variants
        write_bundle(Path(folder).expanduser(), signed, names, self._server.download)
        self.mark_bundled(model, release)

    def mark_bundled(self, model: str, release: int) -> None:
        """Record that a release ships inside an app, so that later releases always get a patch from it.

        This needs the publisher role.

        Args:
            model: The model's name.
            release: The release's number.
        """
        self._server.call("PUT", f"{model_path(model, release)}/bundled", ReleaseInfo)

    def models(self) -> list[str]:
        """The names of the models that have a release."""
        return list(self._server.call("GET", "app", AppInfo).contracts)

    def releases(self, model: str) -> list[ReleaseInfo]:
        """The record of each release of a model, as `release` returns it.

        Args:
            model: The model's name.
        """
        return self._server.call("GET", f"{model_path(model)}/releases", list[ReleaseInfo])

    def release(self, model: str, release: int) -> ReleaseInfo:
        """The record of one release: its contract's hash, its family's record, and each variant's download sizes.

        Args:
            model: The model's name.
            release: The release's number.
        """
        return self._server.call("GET", model_path(model, release), ReleaseInfo)

    def download(self, model: str, release: int) -> Family:
        """Download a release's whole family, with its teacher and training state. This needs the publisher role.

        Args:
            model: The model's name.
            release: The release's number.

        Returns:
            A family that `compress` takes as `previous`. Its files are deleted when this process ends, so call
            `Family.save` to keep them.

        Raises:
            TrustError: A file does not match its hash.
        """
        from shrinkship.family import Family, layout
        from shrinkship.family_files import scratch_folder

        record, folder = self.release(model, release).family, scratch_folder()
        paths = {file.sha256: self._server.download(file, folder / name) for name, file in layout(record).items()}
        return Family(record, paths)

    def teachers(self) -> list[TeacherInfo]:
        """The teachers that the server keeps, each with the releases that were made from it."""
        return self._server.call("GET", "teachers", list[TeacherInfo])

    def download_teacher(self, teacher: TeacherInfo | str, path: str | Path) -> Path:
        """Write a teacher's weights to a safetensors file. This needs the publisher role.

        Args:
            teacher: An entry of `teachers()`, or its `sha256`.
            path: The file to write.

        Returns:
            The file's path.

        Raises:
            NotFoundError: The server has no such teacher.
            TrustError: The file does not match its hash.
        """
        sha256 = teacher if isinstance(teacher, str) else teacher.sha256
        for each in self.teachers():
            if each.sha256 == sha256:
                return self._server.download(each.record.weights, Path(path).expanduser())
        raise NotFoundError(f"there is no teacher {sha256}")

    def app_key(self) -> str:
        """The key that this server's devices send with their reports. It is public, and differs between servers."""
        return self._server.call("GET", "app", AppInfo).app_key

    def device_config(
        self,
        models: str | Sequence[str],
        *,
        trusted_keys: Keys,
        server: str | None = None,
        release: int | Mapping[str, int] | None = None,
    ) -> DeviceConfig:
        """The content of an app's `device.json`: the server, its app key, the trusted keys and the pinned contracts.

        Args:
            models: The name of the model that the app uses, or a list of names.
            trusted_keys: The keys whose signatures the app accepts, private or public. Only the public halves go in.
            server: The URL that devices use, if it is not this client's.
            release: Pin this release's contract. For several models, give a number by name. The default is the contract
                that is on offer, or the newest if nothing is.

        Returns:
            A config that `Bridge` takes. `msgspec.json.encode` turns it into the file's bytes.

        Raises:
            InputError: None of `trusted_keys` signed a release that the app would get.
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
        """The contracts that `device_config` would pin.

        Args:
            models: A model's name, or a list of names.
            release: As in `device_config`.

        Returns:
            By model: the `contract` hash, the `releases` that an app would get, and the ids of their `signers`.
        """
        names = list(dict.fromkeys([models] if isinstance(models, str) else models))
        if release is not None and not isinstance(release, Mapping):
            if len(names) != 1:
                raise InputError('say whose release it is, as release={"model": 2} (--release model=2)')
            release = {names[0]: release}
        numbers = {model: release_number(number) for model, number in (release or {}).items()}
        if unknown := [model for model in numbers if model not in names]:
            raise InputError(f"a release is given for {unknown[0]!r}, which is not among the models")
        return {
            model: self._server.call("GET", f"{model_path(model)}/pin", Pin, query=PinQuery(numbers.get(model)))
            for model in names
        }

    def _upload_missing(self, model: str, family: Family, draft: Draft) -> Plan:
        """Upload the files that the server lacks, and return its plan for the release.

        Labels and vocabularies go first. The server reads them to accept or refuse the draft, so a refused family costs
        no upload of its weights.
        """
        post_draft = partial(self._server.call, "POST", f"{model_path(model)}/drafts", Plan, draft)
        plan = post_draft()
        if lists := set(plan.missing).intersection(meaning.list_files(family.record).values()):
            for file in lists:
                self._server.upload(file, family.paths[file.sha256])
            plan = post_draft()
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


def _record_to_sign(family: Family, plan: Plan) -> FamilyRecord:
    """The family's record, with the contract's `meaning` that the server's plan asks for.

    Only that field is taken from the server, and it is checked against the family's own files. Otherwise a server that
    was taken over could choose what gets signed.
    """
    own = family.record
    if plan.meaning is None or plan.meaning == own.contract.meaning:
        return own
    asked = replace(own.contract, meaning=plan.meaning)
    found = meaning.meaning_of(own, lambda file: family.paths[file.sha256].read_bytes())
    if not meaning.may_sign(asked, own.contract, found):
        raise TrustError("the server asks for a signature on a contract that is not this family's")
    return replace(own, contract=asked)
