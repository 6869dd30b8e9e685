"""The record of a family: `family.json` on disk, and what a publisher sends to the registry."""

from msgspec import Struct

from shrinkship_bridge.protocol.basics import FORMAT, Count, File, Name, Sha256, content_hash
from shrinkship_bridge.protocol.contract import Contract
from shrinkship_bridge.protocol.manifest import Manifest, SignedVariant
from shrinkship_registry.tiers import Tier


class Score(Struct, frozen=True):
    """A task's metric, with its 95% confidence interval.

    Attributes:
        value: The metric. Higher is better.
        low: The lower end of the interval.
        high: The upper end of the interval.
    """

    value: float
    low: float
    high: float


class Stage(Struct, frozen=True, omit_defaults=True):
    """A model's measurements after one step of compression. A figure that was not measured is None.

    Attributes:
        name: The step.
        detail: What the step did, in words.
        score: The metric on `val`.
        parameters: The number of weights.
        macs: The multiply-adds in one call.
        size_bytes: The size of the model.
        download_bytes: The size of its full download, which is compressed.
        peak_memory_bytes: The peak memory of loading and running it.
        p50_ms: The median time of a call, on the machine that measured it.
        p95_ms: The 95th percentile of that time.
        delegated: The share of its operators that an ExecuTorch backend runs, from 0 to 1.
    """

    name: str
    detail: str
    score: Score
    parameters: Count | None = None
    macs: Count | None = None
    size_bytes: Count | None = None
    download_bytes: Count | None = None
    peak_memory_bytes: Count | None = None
    p50_ms: float | None = None
    p95_ms: float | None = None
    delegated: float | None = None


class TeacherRecord(Struct, frozen=True, omit_defaults=True):
    """The model that a family was made from.

    Attributes:
        architecture: The name of its class.
        weights: Its safetensors file. It is private: no device route serves it.
        stage: Its measurements, with its score on `val`.
        test: Its score on `test`, if that split was given.
    """

    architecture: str
    weights: File
    stage: Stage
    test: Score | None = None


class VariantRecord(Struct, frozen=True, omit_defaults=True):
    """One model file of a family, with its measurements.

    Attributes:
        signed: What the signed manifest tells devices: its name, file, runtime, metric, memory and latency.
        download_bytes: The size of its full download.
        macs: The multiply-adds in one call, if they were counted.
        stages: Its measurements after each step of compression, in order.
        test: Its score on `test`, if that split was given.
        state: The private training state that an update starts from.
        previous: The SHA-256 of the file that it replaces, if it was trained as an update.
        patch_bytes: The size of the patch from `previous`.
        drift: A bound on how far its embeddings deviate from those of the first file in its embedding space.
    """

    signed: SignedVariant
    download_bytes: Count
    macs: Count | None
    stages: tuple[Stage, ...]
    test: Score | None = None
    state: File | None = None
    previous: Sha256 | None = None
    patch_bytes: Count | None = None
    drift: float = 0


class FamilyRecord(Struct, frozen=True, kw_only=True):
    """All that is known of a family, apart from the content of its files.

    Attributes:
        contract: The inputs and outputs that an app's code relies on.
        metric: The name of the task's metric.
        tiers: The tiers that it was made for.
        floors: The least metric for each tier, by the tier's name.
        variants: Its model files.
        assets: Other files that devices get, such as labels or a vocabulary, by name.
        teacher: The model that it was made from, if it has one.
        parent: The `hash` of the family that this one updates.
        notes: What the search gave up, in sentences.
        input_names: The teacher's or the imported file's own names for the inputs, where the contract lacks them.
        output_names: The same for the outputs.
        effort: The work that the search allowed itself, as it stood at each stage. Empty if that was not recorded.
        format: The version of this record's format.
    """

    contract: Contract
    metric: str
    tiers: tuple[Tier, ...]
    floors: dict[Name, float]
    variants: tuple[VariantRecord, ...]
    assets: dict[Name, File] = {}
    teacher: TeacherRecord | None = None
    parent: Sha256 | None = None
    notes: tuple[str, ...] = ()
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()
    effort: tuple[float, ...] = ()
    format: int = FORMAT

    @property
    def hash(self) -> str:
        """The SHA-256 of the record's content, which identifies the family."""
        return content_hash(self)

    @property
    def public_files(self) -> list[File]:
        """The files that devices may download: the variants, and then the assets."""
        return [*(variant.signed.file for variant in self.variants), *self.assets.values()]

    @property
    def private_files(self) -> list[File]:
        """The files that devices never get: training states, and the teacher's weights."""
        states = [variant.state for variant in self.variants if variant.state]
        return [*states, self.teacher.weights] if self.teacher else states

    def manifest(self, model: str, release: int, min_release: int) -> Manifest:
        """The manifest that a publisher signs to make this family a release.

        Args:
            model: The model's name.
            release: The release's number.
            min_release: The oldest release that a device may go back to after this one.

        Returns:
            The manifest, unsigned.
        """
        return Manifest(
            model=model,
            release=release,
            min_release=min_release,
            contract_hash=self.contract.hash,
            contract=self.contract,
            floors=self.floors,
            variants=tuple(variant.signed for variant in self.variants),
            assets=self.assets,
        )
