"""Who gets which variant."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from shrinkship.client.base import Calls, model_path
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
MAX_HARDWARE = 30_000  # so many fit in a request


class SelectionCalls(Calls):
    def explain(
        self,
        model: str,
        profile: Profile | Mapping[str, Any] | str | None = None,
        *,
        contract: str | None = None,
        **fields: Any,
    ) -> Explanation:
        """Which variant a device gets, and why each other one lost.

        `profile` may be JSON or a check-in's segment, and `fields` override it: chip, ram_mb, os, abi, runtimes (such
        as ["executorch-1.6-xnnpack", "onnxruntime"]), speed, max_memory_mb and max_p95_ms. Any may be left out.
        """
        request = ExplainRequest(sketch_of(profile, fields), _prefix(contract))
        return self._server.call("POST", f"{model_path(model)}/explain", Explanation, request)

    def coverage(self, model: str, export: str | Path, **options: Any) -> "pd.DataFrame":
        """A row for each model of a Play Console device export, as in `coverage_report`. See `attrs["notes"]` too."""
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
        """Which models of a Play Console device export land in which tier, and which get nothing.

        `assume` gives what the export cannot: runtimes, speed, max_memory_mb and max_p95_ms.
        """
        from shrinkship.coverage import cover, keep
        from shrinkship.coverage.play_export import read_export

        path, assumptions = f"{model_path(model)}/coverage", _checked(assume, Assumptions)

        def ask(hardware: tuple[Hardware, ...]) -> Placements:
            if len(hardware) > MAX_HARDWARE:
                raise InputError(f"the export has {len(hardware):,} kinds of hardware; the most is {MAX_HARDWARE:,}")
            request = CoverageRequest(hardware, assumptions, _prefix(contract))
            return self._server.call("POST", path, Placements, request)

        listed = read_export(Path(export).expanduser())
        kept = keep(listed, [form_factors] if isinstance(form_factors, str) else form_factors, min_sdk)
        return cover(kept, len(listed) - len(kept), ask)


def sketch_of(profile: Profile | Mapping[str, Any] | str | None, fields: Mapping[str, Any]) -> Sketch:
    return _checked({**_fields_of(profile), **fields}, Sketch)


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


def _checked(fields: dict[str, Any], kind: type[T]) -> T:
    runtimes = fields.get("runtimes")
    if isinstance(runtimes, str | list | tuple):
        fields = fields | {"runtimes": list(map(_runtime, [runtimes] if isinstance(runtimes, str) else runtimes))}
    try:  # a DataFrame's cells are NumPy's numbers, which pass through their text
        return msgspec.convert(msgspec.to_builtins(fields, enc_hook=str), kind, strict=False)
    except (msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"the profile is not valid: {cause_of(error)}") from error


def _runtime(given: object) -> object:
    if not isinstance(given, str):
        return given
    name, *rest = given.strip().split("-")
    return {"name": name, "version": rest[0] if rest else None, "backends": rest[1:]}


def _prefix(contract: str | None) -> str | None:
    return None if contract is None else contract.strip().lower()
