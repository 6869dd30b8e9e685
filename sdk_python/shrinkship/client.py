"""The admin API from Python."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlencode

import msgspec

from shrinkship.bundle import write_bundle
from shrinkship.family import Family, layout, scratch_folder
from shrinkship.keys import KeyFiles, key_paths, load_key, public_pem
from shrinkship.release import Release
from shrinkship.transport import Transport, clean_url
from shrinkship_bridge import trust
from shrinkship_bridge.config import DeviceConfig
from shrinkship_bridge.errors import InputError, TrustError
from shrinkship_bridge.manifest import Manifest
from shrinkship_registry import admin
from shrinkship_registry.admin import ReleaseInfo, Rollout, TeacherInfo
from shrinkship_registry.errors import ConflictError, NotFoundError

if TYPE_CHECKING:
    import pandas as pd

PUBLISH_ATTEMPTS = 5


class Client:
    def __init__(self, url: str, token: str, *, allow_http: bool = False) -> None:
        """Plain HTTP is refused except on loopback, unless `allow_http` says that the network is trusted."""
        self._server = Transport(url, token, allow_http)

    def publish(
        self,
        model: str,
        family: Family,
        *,
        signing_key: KeyFiles,
        new_contract: bool = False,
        min_release: int = 0,
        bundled: bool = False,
        quiet: bool = False,
    ) -> Release:
        """Upload a family and sign it here, as the model's next release. No device is offered it until a rollout.

        Devices that take the release refuse any below `min_release` from then on. `bundled` says that it ships
        inside an app, so that every later release gets a patch from it.
        """
        if not isinstance(family, Family):
            raise InputError(f"give a Family, not a {type(family).__name__}; Family.load opens a saved one")
        keys = [load_key(path) for path in key_paths(signing_key)]
        draft = admin.Draft(family.record, new_contract)
        for _ in range(PUBLISH_ATTEMPTS):
            plan = self._server.call("POST", f"{_path(model)}/drafts", admin.Plan, draft)
            for file in plan.missing:
                self._server.upload(file, family.paths[file.sha256])
            signed = trust.sign(family.record.manifest(model, plan.release, int(min_release)), keys)
            body = admin.Publication(draft, signed, bundled)
            try:
                release = Release.of(self._server.call("POST", f"{_path(model)}/releases", ReleaseInfo, body))
            except ConflictError:  # another publisher took the number, and the number is part of what is signed
                continue
            if not quiet:
                print(release.summary())
            return release
        raise ConflictError(f"others keep publishing {model!r} at the same time; try again")

    def sign_again(self, model: str, release: int, *, signing_key: KeyFiles, trusted_keys: KeyFiles) -> None:
        """Add signatures to a release, for apps that trust other keys.

        One of `trusted_keys` must have signed it already. Otherwise the server could choose what gets signed.
        """
        old, manifest = self._verified_manifest(model, release, trusted_keys)
        envelope = msgspec.json.decode(old)
        added = msgspec.json.decode(trust.sign(manifest, [load_key(path) for path in key_paths(signing_key)]))
        if added["payload"] != envelope["payload"]:
            raise InputError(f"release {release} was published by another version of Shrinkship; sign it with that one")
        signatures = {each["keyid"]: each for each in envelope["signatures"] + added["signatures"]}
        body = admin.Signatures(msgspec.json.encode(envelope | {"signatures": list(signatures.values())}))
        self._server.call("PUT", f"{_path(model, release)}/signatures", ReleaseInfo, body)

    def bundle(
        self, model: str, release: int, folder: str | Path, *, trusted_keys: KeyFiles, variants: Sequence[str] = ()
    ) -> None:
        """Write a release to ship inside an app, and mark it as bundled.

        Devices trust a bundle, so its signature is checked here. `variants` defaults to each runtime's smallest.
        """
        signed, _ = self._verified_manifest(model, release, trusted_keys)
        names = [variants] if isinstance(variants, str) else variants
        write_bundle(Path(folder).expanduser(), signed, names, self._server.download)
        self.mark_bundled(model, release)

    def mark_bundled(self, model: str, release: int) -> None:
        """Say that a release ships inside an app. Releases published from now on get a patch from it."""
        self._server.call("PUT", f"{_path(model, release)}/bundled", ReleaseInfo)

    def rollout(
        self, model: str, release: int, *, tier: str | None = None, percent: float = 100, revision: int | None = None
    ) -> Rollout:
        """Offer a release to a share of one tier, or of every tier. At 100 percent it becomes the stable release.

        With the `revision` of a `Rollout`, this fails if the tier has changed since.
        """
        body = admin.RolloutRequest(_number(release), tier, float(percent), revision)
        return self._server.call("POST", f"{_path(model)}/rollouts", Rollout, body)

    def rollback(
        self, model: str, release: int | None = None, *, tier: str | None = None, revision: int | None = None
    ) -> Rollout:
        """Withdraw a release: by default the newest candidate, or else the newest stable release."""
        body = admin.RollbackRequest(None if release is None else _number(release), tier, revision)
        return self._server.call("POST", f"{_path(model)}/rollbacks", Rollout, body)

    def rollouts(self, model: str) -> list[Rollout]:
        """One for each contract that has been rolled out."""
        return self._server.call("GET", f"{_path(model)}/rollouts", list[Rollout])

    def releases(self, model: str) -> list[ReleaseInfo]:
        return self._server.call("GET", f"{_path(model)}/releases", list[ReleaseInfo])

    def release(self, model: str, release: int) -> ReleaseInfo:
        return self._server.call("GET", _path(model, release), ReleaseInfo)

    def download(self, model: str, release: int) -> Family:
        """A release's whole family, with its teacher and training state. `Family.save` keeps it past this process."""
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

    def latency(self, model: str, by: str | Sequence[str] = ("tier", "variant")) -> "pd.DataFrame":
        """Field latency over closed days, by any of tier, variant, release, chip and day.

        Each report weighs the same, however many calls its device made.
        """
        import pandas as pd

        by = [by] if isinstance(by, str) else list(dict.fromkeys(by))
        query = urlencode({"by": by}, doseq=True)
        rows = self._server.call("GET", f"{_path(model)}/latency?{query}", list[admin.LatencyRow])
        columns = [*by, "reports", "p50_ms", "p95_ms", "simulated"]
        return pd.DataFrame([[getattr(row, name) for name in columns] for row in rows], columns=columns)

    def device_config(
        self, models: str | Sequence[str], *, trusted_keys: KeyFiles, server: str | None = None
    ) -> DeviceConfig:
        """What goes in `device.json`. It pins the contract of each model's newest release.

        Only the public halves of `trusted_keys` go in. `server` is the URL for devices, if it is not this client's.
        """
        keys = tuple(public_pem(path) for path in key_paths(trusted_keys))
        app = self._server.call("GET", "app", admin.AppInfo)
        models = [models] if isinstance(models, str) else models
        if unknown := [model for model in models if model not in app.contracts]:
            raise NotFoundError(f"there is no model {unknown[0]!r}; publish it first")
        contracts = {model: app.contracts[model] for model in models}
        return DeviceConfig(clean_url(server or self._server.url), app.app_key, keys, contracts)

    def _verified_manifest(self, model: str, release: int, trusted_keys: KeyFiles) -> tuple[bytes, Manifest]:
        signed = self._server.public_file(self.release(model, release).manifest)
        manifest = trust.verify(signed, [public_pem(path) for path in key_paths(trusted_keys)])
        if (manifest.model, manifest.release) != (model, release):
            raise TrustError(f"the server sent the manifest of another release than {release} of {model!r}")
        return signed, manifest


def _path(model: str, release: int | None = None) -> str:
    path = f"models/{admin.check_model_name(model)}"
    return path if release is None else f"{path}/releases/{_number(release)}"


def _number(release: int) -> int:
    try:  # through its text, so that NumPy's integers and "2" pass, and 1.9 does not become release 1
        return msgspec.convert(str(release), admin.Number, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{release!r} is no release number: they are whole numbers from 1 up") from error
