"""Small real families that take no training: random two-layer networks for ONNX Runtime.

The files run, and their trial samples are real. Their metrics, memory and timings are whatever a test asks for.
"""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from shrinkship.family import Family
from shrinkship_bridge import runtimes
from shrinkship_bridge.protocol.basics import File
from shrinkship_bridge.protocol.contract import Contract, TensorSpec
from shrinkship_bridge.protocol.manifest import Sample, SignedVariant
from shrinkship_bridge.runtimes.sample import kept_values, sample_inputs
from shrinkship_registry.records import FamilyRecord, Score, Stage, TeacherRecord, VariantRecord
from shrinkship_registry.tiers import Tier

CONTRACT = Contract(
    (TensorSpec("x", "float32", (1, 64)),), (TensorSpec("y", "float32", (1, 10)),), outcomes=("accepted",)
)
TIERS = (Tier("entry", min_metric=0.90), Tier("flagship", min_ram_mb=6000, min_metric=0.95))
LAB_SPEED = 10
ASSETS = {"labels.txt": "\n".join(f"digit {n}" for n in range(10)).encode()}


@dataclass
class Spec:
    name: str
    width: int
    metric: float
    peak_memory_bytes: int = 1_000_000
    p95_ms: float = 0.1
    threshold: float | None = None
    space: str | None = None
    drift: float = 0


SPECS = (Spec("small", 32, 0.91), Spec("large", 128, 0.96))


def network(width, version, drift=0):
    """Each version changes a few more weights of the one before, as a light fine-tune would. `drift` moves most."""
    rng = np.random.default_rng(width)
    first, second = rng.normal(size=(64, width)).astype("f"), rng.normal(size=(width, 10)).astype("f")
    second[:version] += 1
    if drift:
        first += drift * np.random.default_rng(version).standard_normal(first.shape, "f")
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "first"], ["h"]), helper.make_node("MatMul", ["h", "second"], ["y"])],
        "network",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 64])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 10])],
        [numpy_helper.from_array(first, "first"), numpy_helper.from_array(second, "second")],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString()


def make_family(folder, version=1, specs=SPECS, tiers=TIERS, contract=CONTRACT, assets=ASSETS, output_names=()):
    folder.mkdir(parents=True, exist_ok=True)
    paths = {}

    def keep(data):
        file = File.of_bytes(data)
        paths[file.sha256] = folder / file.sha256
        paths[file.sha256].write_bytes(data)
        return file

    variants = []
    for spec in specs:
        file = keep(network(spec.width, version, spec.drift))
        [output] = runtimes.load("onnxruntime", paths[file.sha256])(sample_inputs(contract, 0))
        signed = SignedVariant(
            name=spec.name,
            file=file,
            runtime="onnxruntime",
            runtime_version="1.20",
            backends=(),
            metric=spec.metric,
            peak_memory_bytes=spec.peak_memory_bytes,
            p50_ms=spec.p95_ms * 0.8,
            p95_ms=spec.p95_ms,
            lab_speed=LAB_SPEED,
            sample=Sample(0, (tuple(kept_values(output).tolist()),), (0.01,)),
            threshold=spec.threshold,
            space=spec.space,
        )
        stage = Stage("export", "random weights", Score(spec.metric, spec.metric - 0.01, spec.metric + 0.01))
        variants.append(VariantRecord(signed, download_bytes=file.size, macs=74 * spec.width, stages=(stage,)))
    teacher_stage = Stage("teacher", "", Score(0.97, 0.96, 0.98))
    record = FamilyRecord(
        contract=contract,
        metric="accuracy",
        tiers=tuple(tiers),
        floors={tier.name: tier.floor(0.97) for tier in tiers},
        variants=tuple(variants),
        assets={name: keep(data) for name, data in assets.items()},
        output_names=output_names,
        teacher=TeacherRecord("Network", keep(b"private weights %d" % version), teacher_stage),
    )
    return Family(record, paths)
