"""Who gets which variant."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from shrinkship.client.base import ClientBase, model_path
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.basics import cause_of
from shrinkship_bridge.protocol.profile import Profile
from shrinkship_registry.admin.selection import (
    Assumptions,
    CoverageRequest,
    ExplainRequest,
    Explanation,
    Hardware,
    Placements,
    Sketch,
)

if TYPE_CHECKING:
    import pandas as pd

    from shrinkship.coverage import Coverage

T = TypeVar("T")

MAX_PROFILE_JSON = 10_000
MAX_HARDWARE = 30_000  # the distinct kinds that fit in one request's body


class SelectionCalls(ClientBase):
    """The methods of `Client` that say which devices get which variant."""

    def explain(
        self,
        model: str,
        profile: Profile | Mapping[str, Any] | str | None = None,
        *,
        contract: str | None = None,
        **fields: Any,
    ) -> Explanation:
        """Say which variant a device gets, and why each other one lost.

        Example:
            client.explain("digits", chip="sm8550", ram_mb=8192).stable.variant

        Args:
            model: The model's name.
            profile: The device's profile: a `Profile`, a dict, JSON, or the last segment of a check-in's URL.
            contract: The start of a contract's hash. The default is that of the newest release that is rolled out.
            **fields: Fields that override `profile`, or stand without it: chip, ram_mb, os, abi, speed, max_memory_mb,
                max_p95_ms, and runtimes, such as ["executorch-1.6-xnnpack", "onnxruntime"]. The default is a 64-bit
                Android 14 phone with 4 GB, every runtime, and the speed of the publisher's machine.

        Returns:
            The device's `tier`, and for the `stable` release and the `candidate`, each variant's rank with the reason.
            If the device gets nothing, `note` says why.
        """
        request = ExplainRequest(sketch_of(profile, fields), _contract_prefix(contract))
        return self._server.call("POST", f"{model_path(model)}/explain", Explanation, request)

    def coverage(self, model: str, export: str | Path, **options: Any) -> "pd.DataFrame":
        """Show which phone models of a Google Play Console device export get which variant, as a DataFrame.

        Args:
            model: The model's name.
            export: The path of the export's CSV file.
            **options: As in `coverage_report`.

        Returns:
            A row for each phone model, with the fields of `shrinkship.coverage.ModelCoverage` as columns.
            `attrs["notes"]` says what was assumed, and what to do about the models that get nothing.
        """
        import pandas as pd

        report = self.coverage_report(model, export, **options)
        columns, rows = report.rows()
        frame = pd.DataFrame(rows, columns=columns).astype({"min_ram_mb": "Int64", "max_ram_mb": "Int64"})
        frame.attrs["notes"] = report.notes
        return frame

    def coverage_report(
        self,
        model: str,
        export: str | Path,
        *,
        form_factors: str | Sequence[str] = (),
        min_sdk: int = 1,
        contract: str | None = None,
        **assume: Any,
    ) -> "Coverage":
        """Show which phone models of a Google Play Console device export land in which tier, and which get nothing.

        Args:
            model: The model's name.
            export: The path of the export's CSV file.
            form_factors: Keep only these, such as "Phone". The default is all.
            min_sdk: The app's minSdk. Older Android versions are left out.
            contract: The start of a contract's hash. The default is that of the newest release that is rolled out.
            **assume: What the export does not give, as in `explain`: runtimes, speed, max_memory_mb and max_p95_ms.

        Returns:
            The rows of `coverage`, with counts by status and by group.

        Raises:
            InputError: The file is no device export or is too large, a cell cannot be read, or the filters leave no
                model.
        """
        from shrinkship.coverage import build_coverage, filter_models
        from shrinkship.coverage.play_export import read_export

        path, assumptions = f"{model_path(model)}/coverage", _convert(assume, Assumptions)

        def place(hardware: tuple[Hardware, ...]) -> Placements:
            if len(hardware) > MAX_HARDWARE:
                raise InputError(f"the export has {len(hardware):,} kinds of hardware; the most is {MAX_HARDWARE:,}")
            request = CoverageRequest(hardware, assumptions, _contract_prefix(contract))
            return self._server.call("POST", path, Placements, request)

        listed = read_export(Path(export).expanduser())
        kept = filter_models(listed, [form_factors] if isinstance(form_factors, str) else form_factors, min_sdk)
        return build_coverage(kept, len(listed) - len(kept), place)


def sketch_of(profile: Profile | Mapping[str, Any] | str | None, fields: Mapping[str, Any]) -> Sketch:
    """`profile` with `fields` in place of its own, checked. Raises InputError if the result is not valid."""
    return _convert({**_fields_of(profile), **fields}, Sketch)


def _fields_of(profile: Profile | Mapping[str, Any] | str | None) -> dict[str, Any]:
    if isinstance(profile, str):
        text = profile.removeprefix("\ufeff").strip()
        if len(text) > MAX_PROFILE_JSON:
            raise InputError(f"a profile has at most {MAX_PROFILE_JSON:,} characters")
        try:
            profile = msgspec.json.decode(text, type=dict) if text.startswith("{") else Profile.from_segment(text)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise InputError(f"the profile is not valid: {cause_of(error)}") from error
    return msgspec.structs.asdict(profile) if isinstance(profile, Profile) else dict(profile or {})


def _convert(fields: dict[str, Any], kind: type[T]) -> T:
    runtimes = fields.get("runtimes")
    if isinstance(runtimes, str | list | tuple):
        fields = fields | {"runtimes": list(map(_parse_runtime, [runtimes] if isinstance(runtimes, str) else runtimes))}
    try:  # `enc_hook` turns NumPy's numbers, such as a DataFrame's cells, into text that converts
        return msgspec.convert(msgspec.to_builtins(fields, enc_hook=str), kind, strict=False)
    except (msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"the profile is not valid: {cause_of(error)}") from error


def _parse_runtime(given: object) -> object:
    if not isinstance(given, str):
        return given
    name, *rest = given.strip().split("-")
    return {"name": name, "version": rest[0] if rest else None, "backends": rest[1:]}


def _contract_prefix(contract: str | None) -> str | None:
    return None if contract is None else contract.strip().lower()
