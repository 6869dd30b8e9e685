"""The record of a family: `family.json` on disk, and what a publisher sends to the registry."""

from msgspec import Struct

from shrinkship_bridge.protocol.basics import FORMAT, Count, File, Name, Sha256, content_hash
from shrinkship_bridge.protocol.contract import Contract
from shrinkship_bridge.protocol.manifest import Manifest, SignedVariant
from shrinkship_registry.tiers import Tier


class Score(Struct, frozen=True):
    """A task's metric, with its 95% confidence interval."""

    value: float
    low: float
    high: float


class Stage(Struct, frozen=True, omit_defaults=True):
    """A model after one step of compression. A figure that could not be measured is None."""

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
    """`weights` is a safetensors file, and private: no device route serves it. `test` is its score on that split."""

    architecture: str
    weights: File
    stage: Stage
    test: Score | None = None


class VariantRecord(Struct, frozen=True, omit_defaults=True):
    """`state` is the private training state that an update starts from.

    A variant trained as an update names the file that it replaces as `previous`, with the patch's size. `drift`
    bounds how far its embeddings deviate from those of the first file in its space.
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
    """`parent` is the hash of the family that this one updates. `notes` say what the search gave up.

    `input_names` and `output_names` are the teacher's or the imported file's own names for the contract's inputs and
    outputs, where it has names that the contract lacks.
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
    format: int = FORMAT

    @property
    def hash(self) -> str:
        return content_hash(self)

    @property
    def public_files(self) -> list[File]:
        return [*(variant.signed.file for variant in self.variants), *self.assets.values()]

    @property
    def private_files(self) -> list[File]:
        states = [variant.state for variant in self.variants if variant.state]
        return [*states, self.teacher.weights] if self.teacher else states

    def manifest(self, model: str, release: int, min_release: int) -> Manifest:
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
