"""How the search divides its time. Numbers in, seconds and choices out: nothing here reads a clock or runs a model.

Seconds are those of counted work. `left` is always what remains of the budget, which is negative once the time is up.
The constants are rules of thumb.
"""

from typing import NamedTuple

# Before any student is trained.
FIRST_PASS_SHARE = 0.1  # of the time left, to cache the teacher's outputs; later rows are read during training
EXPORT_START_S = 1.5  # a file of any size takes this long to write and measure
EXPORT_WEIGHTS_PER_S, EXPORT_NODES_PER_S = 4e6, 12  # and longer, both with its weights and with its operators
FILE_MACS_PER_S, FILE_ROWS_PER_S = 200e9, 20e3  # and with the rows that it runs
SLOW_EXPORT_S, SLOW_EXPORT_SHARE = 12, 0.02  # past both, a float file is not timed: it is only for comparison

# Updating a shipped variant.
LEAST_UPDATE_SHARE = 0.5  # of a tier's time goes to training, however slow its files are to export
LEAST_UPDATE_S = 3  # even when the time is up, since a tier whose update fails downloads a whole new student


class UpdateAttempt(NamedTuple):
    """The share of the shipped weights that may change, and the share of the update's time that it trains for."""

    changed_share: float
    time_share: float


# The small patches get most of the time. The time shares add up to under one, which leaves some for a new student.
USUAL_UPDATE = UpdateAttempt(0.035, 0.36)
SMALLER_UPDATE = UpdateAttempt(0.01, 0.3)
LARGER_UPDATES = (UpdateAttempt(0.15, 0.14), UpdateAttempt(1.0, 0.12))
MOST_UPDATED_WEIGHTS = 3e6  # a larger student changes as many weights as one of this size, and so a smaller share

# What training must leave, for each floor, to make the files.
EXPORTS_PER_FLOOR = 1  # the student in floats, which the record shows as a stage
EXPORTS_PER_RUNTIME = 1.5  # the quantized file, and sometimes a second one when it falls short
SCORINGS_PER_FLOOR = 5  # passes over `val`, to find the coarsest weight grid
MOST_RESERVED_SHARE = 0.6  # so that a short budget still trains, at the price of ending late
WEIGHTS_PER_ROW = 300  # with more weights for each row that there is time for, training would not make up for a cut
QUICK_SCORING_S = 3  # a coarser grid that is scored this fast is worth its smaller download, even when the time is up
# A teacher past both of these knows far more than its data could teach a student again, whatever the time.
LARGE_WEIGHTS, WEIGHTS_PER_TRAINING_ROW = 5e6, 2000

# A teacher that is too large to train again.
CUT_CALIBRATION_SHARE, ROUNDING_CALIBRATION_SHARE = 0.02, 0.07  # of the whole budget, to measure a curvature
SPARE_CALIBRATION_SHARE = 0.7
CURVATURE_PASSES = 5  # it takes as long for a row as this many forward passes
CALIBRATION_ROWS = 64, 4096  # the fewest and the most
ROUNDINGS_PER_FLOOR = 6
RECOVERY_CYCLES = 7  # in the time for one floor

# The cycles of each floor, as shares of its time. They grow, since the last ones train the student that is kept.
FIRST_FLOOR_CYCLES = (0.2, 0.1, 0.16, 0.24, 0.3)  # the first of them compares the kinds of student
LATER_FLOOR_CYCLES = (0.2, 0.3, 0.5)
FIRST_FLOOR_WEIGHT = 1.5  # it starts from the teacher, and a later floor from a student that is already trained
LEAST_CYCLE_RATIO = 1.2  # to the first student's training: a shorter cycle cannot recover from its own cut
CYCLES_ALWAYS_RUN = 2  # a floor's last ones, however short, or it might get no student
# On a small data set a student soon stops gaining, and more cycles of other sizes are the better use of the time.
ENOUGH_EPOCHS, MOST_CYCLES = 100, 16
STEP_PASSES = 4  # a training step takes about as long as this many forward passes
SHORTENED_SHARE = 0.6  # a cycle that took less of its time does not count as done

# Inside a cycle.
FIRST_KIND_SHARE = 0.5  # of the comparison, so that a second kind gets its turn
KIND_ROWS = 50_000  # with fewer training rows, a comparison shows only which kind was hurt least by its cut
MOST_KIND_EPOCHS = 30  # on a small data set, more passes would take time from the other kinds
LEAST_KIND_SHARE = 0.5  # of a kind's time must remain to start it, so the comparison overruns by at most the rest
CYCLE_TO_RECOVERY = 25  # training between two rounds of pruning is this much shorter than the cycle
LEAST_TRAINING_SHARE = 0.5  # of a cycle goes to training, however long its cuts took


class Timings(NamedTuple):
    """About how many seconds it takes to score a network on `val`, to write and measure its file, and to round it."""

    scoring: float
    exporting: float
    rounding: float = 0


class Cycles(NamedTuple):
    """The seconds of the cycles that remain for one floor, the next one first. Floors count from the highest, at 0."""

    floor: int
    seconds: list[float]


def first_pass_seconds(left: float) -> float:
    return FIRST_PASS_SHARE * max(left, 0)


def estimate_export_seconds(weights: int, nodes: int) -> float:
    return EXPORT_START_S + weights / EXPORT_WEIGHTS_PER_S + nodes / EXPORT_NODES_PER_S


def estimate_file_seconds(macs: int, rows: int) -> float:
    return rows * (macs / FILE_MACS_PER_S + 1 / FILE_ROWS_PER_S)


def should_time_floats(total: float, timings: Timings) -> bool:
    return timings.exporting <= max(SLOW_EXPORT_S, SLOW_EXPORT_SHARE * total)


def update_seconds(left: float, tiers: int, runtimes: int, timings: Timings) -> float:
    """The training time for updating one tier's variant for one runtime."""
    per_tier = left / tiers
    return max(per_tier - timings.exporting * runtimes, LEAST_UPDATE_SHARE * per_tier, LEAST_UPDATE_S) / runtimes


def changed_share(attempt: UpdateAttempt, weights: int) -> float:
    return attempt.changed_share * (min(MOST_UPDATED_WEIGHTS / weights, 1) if attempt.changed_share < 1 else 1)


def reserved_for_files(left: float, floors: int, runtimes: int, timings: Timings) -> float:
    """The seconds that training must leave for quantizing, writing and measuring the files."""
    exports = EXPORTS_PER_FLOOR + EXPORTS_PER_RUNTIME * runtimes
    needed = floors * (exports * timings.exporting + SCORINGS_PER_FLOOR * timings.scoring)
    return min(needed, MOST_RESERVED_SHARE * max(left, 0))


def has_time_to_train(seconds: float, weights: int, val_rows: int, timings: Timings) -> bool:
    """Whether `seconds` allow enough rows for a teacher of this size, at the speed at which it scored `val`."""
    return seconds > 0 and weights * timings.scoring <= WEIGHTS_PER_ROW * seconds * val_rows


def outweighs_its_data(weights: int, train_rows: int) -> bool:
    """`train_rows` is zero if the data does not say how many it has."""
    return weights > LARGE_WEIGHTS and 0 < train_rows * WEIGHTS_PER_TRAINING_ROW < weights


def calibration_rows(seconds: float, val_rows: int, timings: Timings) -> int:
    rows = seconds * val_rows / max(CURVATURE_PASSES * timings.scoring, 1e-9)
    return int(min(max(rows, CALIBRATION_ROWS[0]), CALIBRATION_ROWS[1]))


def rounding_and_files_seconds(total: float, runtimes: int, timings: Timings) -> float:
    """What one floor needs to find a float network's fewest bits, and to write and measure its files."""
    tries = ROUNDINGS_PER_FLOOR * (timings.rounding + timings.scoring)
    return ROUNDING_CALIBRATION_SHARE * total + tries + EXPORTS_PER_RUNTIME * runtimes * timings.exporting


def calibration_seconds(total: float, left: float, timings: Timings) -> float:
    """The time to measure the curvature for rounding: its share, and most of any that training has left over."""
    spare = left - rounding_and_files_seconds(total, 1, timings)
    return ROUNDING_CALIBRATION_SHARE * total + SPARE_CALIBRATION_SHARE * max(spare, 0)


def recovery_cycle(seconds: float, usual: float) -> float:
    """The length of the next cycle, with `seconds` left. The last takes them all."""
    return seconds if seconds < 1.5 * usual else usual


def next_cycles(seconds: float, floors: int, cycles_done: int) -> Cycles | None:
    """Divide `seconds` among all the cycles that are not done, and give those of the current floor.

    None when the cycles or the seconds have run out. Ask again after each cycle, so that the rest absorb its overrun.
    """
    first = [(0, FIRST_FLOOR_WEIGHT * share) for share in FIRST_FLOOR_CYCLES]
    later = [(floor, share) for floor in range(1, floors) for share in LATER_FLOOR_CYCLES]
    rest = [*first, *later][cycles_done:]
    if not rest or seconds <= 0:
        return None
    current, unit = rest[0][0], seconds / sum(share for _, share in rest)
    return Cycles(current, [unit * share for floor, share in rest if floor == current])


def should_skip(cycles: Cycles, first_student_seconds: float) -> bool:
    """Whether the next cycle is too short to help, so that its time is better left to the later ones."""
    return len(cycles.seconds) > CYCLES_ALWAYS_RUN and cycles.seconds[0] <= LEAST_CYCLE_RATIO * first_student_seconds


def shortened(seconds: float, total: float, epoch_seconds: float) -> float:
    """A cycle's seconds, cut to enough epochs. Many more cycles would pick a student for its luck on `val`."""
    return min(seconds, max(ENOUGH_EPOCHS * epoch_seconds, total / MOST_CYCLES))


def first_kind_limits(seconds: float, rows: int) -> tuple[float, float]:
    """The seconds and the epochs after which the first kind of student stops. The others get the time that it took."""
    return FIRST_KIND_SHARE * seconds, min(KIND_ROWS / rows, MOST_KIND_EPOCHS)


def has_time_for_a_kind(cycle_left: float, seconds_per_kind: float) -> bool:
    return cycle_left >= LEAST_KIND_SHARE * seconds_per_kind


def recovery_seconds(cycle_seconds: float) -> float:
    """The training time between two rounds of pruning."""
    return cycle_seconds / CYCLE_TO_RECOVERY


def training_seconds(cycle_seconds: float, spent_on_cuts: float) -> float:
    return max(cycle_seconds - spent_on_cuts, LEAST_TRAINING_SHARE * cycle_seconds)


def has_time_to_round(left: float, timings: Timings) -> bool:
    """Whether one more weight grid may be scored, which must leave time to export the one that is chosen."""
    one_try = timings.rounding + timings.scoring
    return one_try < QUICK_SCORING_S or left > one_try + timings.exporting
