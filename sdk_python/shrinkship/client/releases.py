"""Publishing and fetching releases. Cryptography and NumPy load in the calls that need them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from shrinkship.client.calls import Calls, model_path
from shrinkship.release import Release
from shrinkship.transport import clean_url
from shrinkship_bridge.config import DeviceConfig
from shrinkship_bridge.errors import InputError, TrustError
from shrinkship_bridge.manifest import Manifest
from shrinkship_registry.admin.releases import AppInfo, Draft, Plan, Publication, ReleaseInfo, Signatures, TeacherInfo
from shrinkship_registry.errors import ConflictError, NotFoundError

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
        min_release: int = 0,
        bundled: bool = False,
        quiet: bool = False,
    ) -> Release:
        """Upload a family and sign it here, as the model's next release. No device is offered it until a rollout.

        Devices that take the release refuse any below `min_release` from then on. `bundled` says that it ships
        inside an app, so that every later release gets a patch from it.
        """
        from shrinkship.family import Family
        from shrinkship.keys import private_keys
        from shrinkship_bridge import trust

        if not isinstance(family, Family):
            raise InputError(f"give a Family, not a {type(family).__name__}; Family.load opens a saved one")
        keys = private_keys(signing_key)
        draft = Draft(family.record, new_contract)
        for _ in range(PUBLISH_ATTEMPTS):
            plan = self._server.call("POST", f"{model_path(model)}/drafts", Plan, draft)
            for file in plan.missing:
                self._server.upload(file, family.paths[file.sha256])
            signed = trust.sign(family.record.manifest(model, plan.release, int(min_release)), keys)
            body = Publication(draft, signed, bundled)
            try:
                release = Release.of(self._server.call("POST", f"{model_path(model)}/releases", ReleaseInfo, body))
            except ConflictError:  # another publisher took the number, and the number is part of what is signed
                continue
            if not quiet:
                print(release.summary())
            return release
        raise ConflictError(f"others keep publishing {model!r} at the same time; try again")

    def sign_again(self, model: str, release: int, *, signing_key: Keys, trusted_keys: Keys) -> None:
        """Add signatures to a release, for apps that trust other keys.

        One of `trusted_keys` must have signed it already. Otherwise the server could choose what gets signed.
        """
        from shrinkship.keys import private_keys
        from shrinkship_bridge import trust

        signed, _ = self._verified_manifest(model, release, trusted_keys)
        body = Signatures(trust.add_signatures(signed, private_keys(signing_key)))
        self._server.call("PUT", f"{model_path(model, release)}/signatures", ReleaseInfo, body)

    def bundle(
        self, model: str, release: int, folder: str | Path, *, trusted_keys: Keys, variants: Sequence[str] = ()
    ) -> None:
        """Write a release to ship inside an app, and mark it as bundled.

        Devices trust a bundle, so its signature is checked here. `variants` defaults to each runtime's smallest.
        """
        from shrinkship.bundle import write_bundle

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
        from shrinkship.family import Family, layout, scratch_folder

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
        self, models: str | Sequence[str], *, trusted_keys: Keys, server: str | None = None
    ) -> DeviceConfig:
        """What goes in `device.json`. It pins the contract of each model's newest release.

        Only the public halves of `trusted_keys` go in. `server` is the URL for devices, if it is not this client's.
        """
        from shrinkship.keys import public_keys

        keys = public_keys(trusted_keys)
        app = self._server.call("GET", "app", AppInfo)
        models = [models] if isinstance(models, str) else models
        if unknown := [model for model in models if model not in app.contracts]:
            raise NotFoundError(f"there is no model {unknown[0]!r}; publish it first")
        contracts = {model: app.contracts[model] for model in models}
        return DeviceConfig(clean_url(server or self._server.url), app.app_key, keys, contracts)

    def _verified_manifest(self, model: str, release: int, trusted_keys: Keys) -> tuple[bytes, Manifest]:
        from shrinkship.keys import public_keys
        from shrinkship_bridge import trust

        signed = self._server.read(self.release(model, release).manifest)
        manifest = trust.verify(signed, public_keys(trusted_keys))
        if (manifest.model, manifest.release) != (model, release):
            raise TrustError(f"the server sent the manifest of another release than {release} of {model!r}")
        return signed, manifest
