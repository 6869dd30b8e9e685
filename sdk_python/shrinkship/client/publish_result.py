"""What publishing returns."""

from shrinkship.abis import describe_abis, group_by_runtimes
from shrinkship_bridge.protocol.runtimes import ABIS
from shrinkship_registry.admin.releases import ReleaseInfo
from shrinkship_registry.display.figures import size


class Release(int):
    """A release's number, as `Client.publish` returns it. It is an `int`, so `Client.rollout` takes it as it is.

    Attributes:
        info: The server's record of the release, with its `contract` hash, its `family`, and in `downloads` each
            variant's full and patch bytes.
        repeated: Whether an earlier try had published this family already, so that no new release was made.
    """

    info: ReleaseInfo
    repeated: bool

    @classmethod
    def of(cls, info: ReleaseInfo, repeated: bool = False) -> "Release":
        """The number of the release that `info` describes, with `info` and `repeated` as its attributes."""
        release = cls(info.number)
        release.info, release.repeated = info, repeated
        return release

    def summary(self) -> str:
        """The text that `Client.publish` prints: each variant's download sizes, and the ABIs that get no variant."""
        info = self.info
        width = max(len(each.variant) for each in info.downloads)
        state = "was published already" if self.repeated else "is published"
        lines = [f"Release {info.number} of {info.model} {state}. Devices get it once it is rolled out."]
        lines += [
            f"  {each.variant:{width}}  full {size(each.full_bytes):>9}  patch {size(each.patch_bytes):>9}"
            for each in info.downloads
        ]
        published = {variant.signed.runtime for variant in info.family.variants}
        lines += [
            f"It has no variant for {' or '.join(runtimes)}, so {describe_abis(abis)} will get nothing."
            for runtimes, abis in group_by_runtimes(ABIS).items()
            if published.isdisjoint(runtimes)
        ]
        if info.min_release > 1:
            lines.append(f"A device that takes it can never be rolled back to a release below {info.min_release}.")
        return "\n".join(lines)
