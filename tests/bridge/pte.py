"""Families of one small real ExecuTorch file each: an int8 CNN, and a word model with a quantized embedding."""

from pathlib import Path

from shrinkship.family import Family
from shrinkship_bridge import runtimes
from shrinkship_bridge.protocol.basics import File
from shrinkship_bridge.protocol.contract import Contract, TensorSpec
from shrinkship_bridge.protocol.manifest import Sample, SignedVariant
from shrinkship_bridge.runtimes.sample import kept_values, sample_inputs
from shrinkship_registry.records import FamilyRecord, VariantRecord
from shrinkship_registry.tiers import Tier
from tests.families import LAB_SPEED

FIXTURES = Path(__file__).parents[1] / "delta" / "fixtures"
CONTRACTS = {
    "int8": Contract((TensorSpec("image", "float32", (1, 1, 8, 8)),), (TensorSpec("y", "float32", (1, 10)),)),
    "tied": Contract(
        (TensorSpec("tokens", "int64", (1, 4), low=0, high=127),), (TensorSpec("y", "float32", (1, 128)),)
    ),
}


def pte_family(kind, version="old"):
    """The file and its trial sample are real. Its metric, memory and timings are made up."""
    path, contract = FIXTURES / f"{kind}_{version}.pte", CONTRACTS[kind]
    [output] = runtimes.load("executorch", path)(sample_inputs(contract, 0))
    signed = SignedVariant(
        name="small",
        file=File.of(path),
        runtime="executorch",
        runtime_version="1.6",
        backends=("xnnpack",),
        metric=0.9,
        peak_memory_bytes=1_000_000,
        p50_ms=0.1,
        p95_ms=0.1,
        lab_speed=LAB_SPEED,
        sample=Sample(0, (tuple(kept_values(output).tolist()),), (0.001,)),
    )
    record = FamilyRecord(
        contract=contract,
        metric="accuracy",
        tiers=(Tier("all", min_metric=0.9),),
        floors={"all": 0.9},
        variants=(VariantRecord(signed, download_bytes=signed.file.size, macs=None, stages=()),),
    )
    return Family(record, {signed.file.sha256: path})
