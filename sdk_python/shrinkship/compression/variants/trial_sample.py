"""Chooses the synthetic inputs of a device's trial, and checks that broken outputs would fail it."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from shrinkship.compression.errors import ExportError
from shrinkship.compression.outputs.agreement import MAX_OUTPUT_ELEMENTS
from shrinkship.compression.outputs.parts import parts_of
from shrinkship.compression.variants.trial_bounds import TOLERANCE, PartValues, Strength, make_check, margins
from shrinkship_bridge.protocol.contract import Contract, TensorSpec
from shrinkship_bridge.protocol.manifest import Probe, Sample
from shrinkship_bridge.runtimes.inputs import Array
from shrinkship_bridge.runtimes.sample import Ranges, kept_values, probe_inputs, sample_inputs

MAX_CALLS = 24  # in a trial: a yes-or-no output needs about this many calls to rule out guessing
# How many synthetic inputs are run, to choose the trial's calls from. A model with few output values needs more, since
# a handful of inputs may all give the same answer.
CANDIDATE_PROBES, CANDIDATE_PROBES_IF_NARROW = 24, 96
MAX_NARROW_VALUES = 16  # a model with at most this many values in all its outputs is narrow
RANGE_GAINS = (1, 4, 16, 1 / 4)  # factors on the range of the real inputs, tried in turn until the outputs vary enough
_CONTINUOUS = ("float32", "float16", "int16", "int8", "uint8")  # the other inputs are tokens, lengths and masks

Run = Callable[[list[list[Array]]], list[list[Array]]]


def make_sample(contract: Contract, run: Run, real_inputs: Sequence[Array], real_outputs: Sequence[Array]) -> Sample:
    """The inputs and output checks of a file's trial.

    `run` calls the file on each of several inputs. No real row is put in the sample, only the inputs' ranges. Raises
    ExportError unless every constant output fails the sample, and unrelated outputs nearly always do.
    """
    seed, first = _first_call(contract, run)
    attempts: dict[Ranges, tuple[Sample, list[Strength]]] = {}
    for gain in RANGE_GAINS:
        ranges = tuple(_range(spec, real, gain) for spec, real in zip(contract.inputs, real_inputs, strict=True))
        if ranges not in attempts:
            attempts[ranges] = _sample_for_ranges(contract, run, (seed, first), ranges, real_outputs)
        sample, strengths = max(attempts.values(), key=lambda each: (max(each[1]), sum(each[1]) / len(each[1])))
        if min(strengths) is Strength.ROBUST:
            break
    if max(strengths) >= Strength.REJECTS_UNRELATED:
        return sample
    raise ExportError(
        "the file gives nearly the same output for every synthetic input, so a device could not tell it from a broken "
        "one. If it ends in a sigmoid or a threshold, export the score from before that step, or give that "
        "score as a further output."
    )


def _first_call(contract: Contract, run: Run) -> tuple[int, list[Array]]:
    for seed in range(0, 80, 10):
        [outputs] = run([sample_inputs(contract, seed)])
        if [each.shape for each in outputs] != [spec.shape for spec in contract.outputs]:
            raise ExportError(f"the file gives {[each.shape for each in outputs]}, which is not the contract's shape")
        if _usable(contract, outputs):
            return seed, outputs
    raise ExportError("the file gives NaN or infinity on synthetic input, so no device could try it")


def _sample_for_ranges(
    contract: Contract, run: Run, first: tuple[int, list[Array]], ranges: Ranges, real_outputs: Sequence[Array]
) -> tuple[Sample, list[Strength]]:
    """A sample with inputs in these `ranges`, and the strength of each part's check.

    A part that is constant on real data too has no say, so its strength is left out.
    """
    seed, probes, calls = first[0], [Probe(first[0], 1)], [first[1]]
    for probe in _probes(contract, ranges):
        [outputs] = run([probe_inputs(contract, probe, ranges)])
        if _usable(contract, outputs):
            probes.append(probe)
            calls.append(outputs)
    stacked = [np.stack(each) for each in zip(*calls, strict=True)]
    parts = list(_parts(contract, stacked))
    order = _most_varied([stacked[output].reshape(len(calls), -1)[:, indices] for output, indices, _ in parts])
    # The first call uses the contract's ranges, since older bridges, which have no probes, make only that call.
    noise = [_rounding_noise(contract, run, probes[at], ranges if at else (), ranges, calls[at]) for at in order]
    checks, strengths = [], []
    widest_margins: dict[int, float] = {}
    for output, indices, discrete in parts:
        values = stacked[output].reshape(len(calls), -1)[:, indices].astype(np.float32)
        moved = np.stack([each[output][indices] for each in noise])
        # Real rows may have another length than the contract's greatest, and are then cut or repeated to fit.
        real = real_outputs[output].reshape(len(real_outputs[output]), -1).astype(np.float32)
        size = float(np.abs(real).max(initial=0))
        real = real.take(indices, 1, mode="wrap") if real.size else values
        part_values = PartValues(values[order], moved, values, real, size, discrete)
        check, strength = make_check(output, indices, part_values)
        checks.append(check)
        strengths += [strength] if strength > Strength.NONE or np.ptp(real, 0).any() else []
        widest_margins[output] = max(widest_margins.get(output, 0), float(margins(part_values)[0].max()))
    needed = max(bound.call for check in checks for bound in check.bounds)
    kept = tuple(tuple(float(f"{value:.4g}") for value in kept_values(each)) for each in first[1])
    tolerances = tuple(_tolerance(each, widest_margins.get(output, 0)) for output, each in enumerate(first[1]))
    chosen = tuple(probes[at] for at in order[1 : needed + 1])
    return Sample(seed, kept, tolerances, chosen, tuple(ranges), tuple(checks)), strengths or [Strength.NONE]


def _probes(contract: Contract, ranges: Ranges) -> Iterator[Probe]:
    """Candidate inputs: noise, stripes and flat fields, since many models give all noise nearly the same output."""
    size = sum(math.prod(spec.shape) for spec in contract.outputs)
    count = min(
        CANDIDATE_PROBES_IF_NARROW if size <= MAX_NARROW_VALUES else CANDIDATE_PROBES,
        max(MAX_OUTPUT_ELEMENTS // max(size, 1), 6),
    )
    longest = max((math.prod(s.shape) for s, span in zip(contract.inputs, ranges, strict=True) if span), default=1)
    runs = [max(round(longest**power), 1) for power in (0, 0.2, 0, 0.4, 0.6, 0.8)]
    return (Probe(100 + number * len(contract.inputs), runs[number % len(runs)]) for number in range(count))


def _range(spec: TensorSpec, real: Array, gain: float) -> tuple[float, float] | None:
    """The range of an input's probes: that of the real values, times `gain`, within the contract and the dtype.

    The real range is rounded to one digit. It is None for inputs that are not continuous, such as tokens.
    """
    if spec.dtype not in _CONTINUOUS or not real.size:
        return None
    low, high = (float(f"{each:.1g}") for each in np.percentile(real.astype(np.float32), [0.1, 99.9]))
    middle, half_width = (low + high) / 2, gain * ((high - low) / 2 or 1)
    limits = np.finfo(spec.dtype) if spec.dtype.startswith("float") else np.iinfo(spec.dtype)
    lowest = float(limits.min) if spec.low is None else spec.low
    highest = float(limits.max) if spec.high is None else spec.high
    ends = [
        float(f"{each:.3g}") if real.dtype.kind == "f" else round(each)
        for each in (middle - half_width, middle + half_width)
    ]
    return float(min(max(ends[0], lowest), highest)), float(min(max(ends[1], lowest), highest))


def _usable(contract: Contract, outputs: Sequence[Array]) -> bool:
    pairs = zip(outputs, contract.outputs, strict=True)
    return all(each.shape == spec.shape and np.isfinite(each).all() for each, spec in pairs)


def _parts(contract: Contract, stacked: Sequence[Array]) -> Iterator[tuple[int, Array, bool]]:
    """For each part: its output's position, its flat indices in that output, and whether it is discrete."""
    indices = [torch.arange(math.prod(spec.shape)).view(1, *spec.shape) for spec in contract.outputs]
    for part in parts_of([torch.from_numpy(each) for each in stacked]):
        yield part.output, part.of(indices).flatten().numpy(), part.discrete


def _most_varied(parts: Sequence[Array]) -> list[int]:
    """A greedy order of the calls: the first, and then always the one furthest from the mean of those chosen."""
    floats = [each.astype(np.float32) for each in parts]
    calls = np.concatenate([each / (np.sqrt(each.var(0).sum()) or 1) for each in floats], 1)
    calls -= calls.mean(0)
    products, order = calls @ calls.T, [0]
    while len(order) < min(MAX_CALLS, len(calls)):
        distances = products.diagonal() - 2 * products[order].mean(0)
        distances[order] = -np.inf
        order.append(int(distances.argmax()))
    return order


def _rounding_noise(
    contract: Contract, run: Run, probe: Probe, used: Ranges, ranges: Ranges, outputs: Sequence[Array]
) -> list[Array]:
    """How far each output value moves when the inputs move by up to one int8 step.

    That changes the rounding in every layer, so it estimates how far correct kernels on another chip may differ.
    """
    inputs, random = probe_inputs(contract, probe, used), np.random.default_rng(probe.seed)

    def perturbed(array: Array, span: tuple[float, float] | None) -> Array:
        if span is None:
            return array
        step = (span[1] - span[0]) / 255
        moved = array + random.uniform(-step, step, array.shape)
        moved = moved.clip(min(span[0], array.min()), max(span[1], array.max()))
        return np.asarray(moved if array.dtype.kind == "f" else moved.round(), array.dtype)

    again = run([list(map(perturbed, inputs, ranges)) for _ in range(2)]) if any(ranges) else []
    noise = [np.zeros(each.size, np.float32) for each in outputs]
    for other in again:
        for largest, ours, theirs in zip(noise, outputs, other, strict=True):
            moved = np.abs(ours.astype(np.float32) - theirs).ravel() if ours.shape == theirs.shape else np.inf
            np.maximum(largest, np.nan_to_num(moved, nan=1e30, posinf=1e30), out=largest)
    return noise


def _tolerance(output: Array, margin: float) -> float:
    """The tolerance of the evenly spaced output values, which are all that older bridges check.

    It is wide, since a single value outside it fails the trial.
    """
    values = output.astype(float)
    size = max(np.ptp(values), np.abs(values).max(), 1e-3) if values.size else 0
    return float(f"{max(TOLERANCE * size, 2 * margin):.2g}")
