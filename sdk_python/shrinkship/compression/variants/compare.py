"""Checks that need a second model: for inputs or outputs that were swapped, and embeddings that no longer match."""

import contextlib
import itertools

from shrinkship.compression.errors import ExportError
from shrinkship.compression.export import describe
from shrinkship.compression.outputs.agreement import Outputs
from shrinkship.compression.outputs.parts import Part
from shrinkship.compression.variants.evaluate import Evaluator
from shrinkship.family_files import FamilyFiles
from shrinkship_bridge.errors import InputError
from shrinkship_registry.meaning import declared, moved_name

UNRELATED_DEVIATION = 0.5  # more than compressing the same model could cause
_NEW_CONTRACT = "If that is meant, give the task a `meaning` of its own, which makes a new contract."


def swapped_outputs(ours: Outputs, theirs: Outputs) -> tuple[int, int] | None:
    """Positions (i, j) such that our output i matches their output j and not their output i, or None."""
    for one, other in itertools.permutations(range(len(ours)), 2):
        if ours[one].shape == theirs[other].shape and _deviation(
            ours, one, theirs, other
        ) < UNRELATED_DEVIATION < _deviation(ours, one, theirs):
            return one, other
    return None


def check_compatible(evaluator: Evaluator, previous: FamilyFiles | None) -> None:
    """Raise InputError if the new model has the contract of `previous`, but its installed apps would misread it."""
    agreement = evaluator.agreement
    assert agreement
    if previous is None or declared(previous.contract) != evaluator.contract:
        return
    record, variant = max(
        zip(previous.record.variants, previous.variants, strict=True), key=lambda pair: pair[1].metric
    )
    with contextlib.suppress(ExportError):  # a previous file that no longer runs cannot be compared
        if name := moved_name(previous.record.input_names or describe(variant.path).inputs, agreement.input_names):
            raise InputError(f"the input {name!r} has another position than in `previous`. {_NEW_CONTRACT}")
        if not agreement.reference:
            return
        shipped = evaluator.outputs(variant.path, agreement.rows)
        if swapped := swapped_outputs(agreement.reference, shipped):
            raise InputError(f"output {swapped[0]} is what output {swapped[1]} was in `previous`. {_NEW_CONTRACT}")
        if record.signed.space is None and any(
            _deviation(agreement.reference, at, shipped) > UNRELATED_DEVIATION for at in agreement.embeddings
        ):
            raise InputError(
                "the embeddings no longer match those of `previous`, which has no embedding space, so its apps would "
                f"not be asked before their stored vectors became useless. {_NEW_CONTRACT}"
            )


def _deviation(ours: Outputs, index: int, theirs: Outputs, other: int | None = None) -> float:
    at = index if other is None else other
    return float(Part.measured(theirs, at).deviation(ours[index], theirs[at]))
