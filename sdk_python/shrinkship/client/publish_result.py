"""What publishing returns."""

from shrinkship_registry.admin.releases import ReleaseInfo
from shrinkship_registry.display.figures import size


class Release(int):
    """A release's number, which also carries the registry's record of it as `info`.

    `repeated` says that an earlier try had published it already.
    """

    info: ReleaseInfo
    repeated: bool

    @classmethod
    def of(cls, info: ReleaseInfo, repeated: bool = False) -> "Release":
        release = cls(info.number)
        release.info, release.repeated = info, repeated
        return release

    def summary(self) -> str:
        info = self.info
        width = max(len(each.variant) for each in info.downloads)
        state = "was published already" if self.repeated else "is published"
        lines = [f"Release {info.number} of {info.model} {state}. Devices get it once it is rolled out."]
        lines += [
            f"  {each.variant:{width}}  full {size(each.full_bytes):>9}  patch {size(each.patch_bytes):>9}"
            for each in info.downloads
        ]
        if all(variant.signed.runtime != "onnxruntime" for variant in info.family.variants):
            lines.append("It has no ONNX variant, so 32-bit devices, which cannot run ExecuTorch, will get nothing.")
        if info.min_release > 1:
            lines.append(f"A device that takes it can never be rolled back to a release below {info.min_release}.")
        return "\n".join(lines)
