"""Checks of the arguments that `compress` and `Family.from_files` share."""

import math
from collections.abc import Sequence
from numbers import Real

from shrinkship.compression.tasks.base import Task
from shrinkship.compression.tasks.classification import Classification
from shrinkship.family_files import FamilyFiles
from shrinkship_bridge.errors import InputError
from shrinkship_registry.tiers import Tier, check_tiers


def checked(
    task: Task | None, tiers: Sequence[Tier], previous: FamilyFiles | None, max_deviation: float | None
) -> tuple[Task, tuple[Tier, ...]]:
    """The task, or the default one, and the tiers from lowest to highest. Raises InputError."""
    if not isinstance(task, Task | None):
        raise InputError("task must be an instance of ss.Task, such as ss.Classification()")
    if not isinstance(previous, FamilyFiles | None):
        raise InputError(f"previous must be a Family, not a {type(previous).__name__}; Family.load opens a saved one")
    limit: object = max_deviation
    if limit is not None and not (isinstance(limit, Real) and (0 < float(limit) < 1 or float(limit) == math.inf)):
        raise InputError(f"max_deviation is a share between 0 and 1, such as 0.05, or math.inf; not {limit!r}")
    task = task or Classification()
    return task, check_tiers(tiers, task.is_share)
