"""`state.json`: what a device holds and remembers about one model, and each change to it. No I/O."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from shrinkship_bridge.manifest import Manifest, SignedVariant
from shrinkship_bridge.offer import MAX_DENIED, Denied, Offer
from shrinkship_bridge.profile import Profile
from shrinkship_bridge.report import Verdict
from shrinkship_bridge.wire import FORMAT, Count, File, Name, Sha256

DAY_S = 86_400
MAX_ATTEMPTS = 2
MAX_BLOCKS = 32
MAX_BLOCK_DAYS = 32
MAX_WITHDRAWN = 1024
# Well above the one call in 20 that a p95 budget allows, so that noise does not make a day slow.
SLOW_SHARE = 3 / 16
_BUDGET_MISSES = ("slow", "memory")


class Period(Struct, frozen=True):
    """A wait. It also ends if the clock is set to before its start, so that a wrong clock cannot prolong it."""

    start: float = 0
    seconds: float = 0

    def left(self, now: float) -> float:
        return max(self.start + self.seconds - now, 0) if now >= self.start else 0


class ModelSet(Struct, frozen=True, omit_defaults=True):
    """One variant of a release with its assets. The signed `manifest` names their files.

    `passed_on` is the runtime and version on which it last passed a trial, at `p95_ms`. Of its `calls` on `day`,
    `slow_calls` missed the latency budget; `slow_days` counts the slow days in a row before that one.
    It is `distrusted` once the app no longer trusts any key that signed it.
    """

    contract: Sha256
    release: Count
    variant: Name
    manifest: File
    stepped_down: Name | None = None
    bundled: bool = False
    downloaded_bytes: Count = 0
    passed_on: str = ""
    p95_ms: float = 0
    day: int = 0
    calls: Count = 0
    slow_calls: float = 0
    slow_days: Count = 0
    distrusted: bool = False

    def is_same(self, other: "ModelSet | None") -> bool:
        return other is not None and (other.release, other.variant) == (self.release, self.variant)


class Block(Struct, frozen=True):
    """A file that failed its trial. The block holds only under the same `conditions`: runtime and budgets."""

    file: Sha256
    set: ModelSet
    conditions: str
    verdict: Verdict
    reason: str
    failures: Count
    period: Period


class State(Struct, frozen=True, kw_only=True):
    """`secret` decides the device's cohorts, and never leaves it. `keys` are the hashes of the keys last trusted.

    `attempts` counts each file's trials that began and never ended. `min_releases` is by contract. `space` is the
    embedding space of the app's templates, and `accepted_space` one that the app has agreed to move to.
    `withdrawn`, `denied` and the budgets are from the last offer. `pause` is a wait that the server asked for.
    """

    secret: Sha256
    active: ModelSet | None = None
    previous: ModelSet | None = None
    pending: ModelSet | None = None
    attempts: dict[Sha256, Count] = {}
    blocks: tuple[Block, ...] = ()
    keys: tuple[Sha256, ...] = ()
    min_releases: dict[Sha256, Count] = {}
    withdrawn: tuple[Count, ...] = ()
    denied: tuple[Denied, ...] = ()
    max_memory_mb: float | None = None
    max_p95_ms: float | None = None
    space: str | None = None
    accepted_space: str | None = None
    failed_updates: Count = 0
    pause: Period = Period()
    format: int = FORMAT

    @property
    def sets(self) -> list[ModelSet]:
        return [each for each in (self.pending, self.active, self.previous) if each]


def with_budgets(state: State, profile: Profile) -> Profile:
    """A budget that the app leaves out is the tier's."""
    return replace(
        profile,
        max_memory_mb=profile.max_memory_mb or state.max_memory_mb,
        max_p95_ms=profile.max_p95_ms or state.max_p95_ms,
    )


def in_good_standing(state: State, held: ModelSet) -> bool:
    lowest = state.min_releases.get(held.contract, 0)
    return held.release >= lowest and not _recalled(state, held) and not held.distrusted


def lineup(state: State, contract: str, bundled: Sequence[ModelSet]) -> list[ModelSet]:
    """The sets to run, best first. The active one is the last resort even if withdrawn, as it beats having none."""
    seen = [(held.manifest, held.variant) for held in state.sets]
    unseen = [each for each in bundled if (each.manifest, each.variant) not in seen]
    good = [each for each in (*state.sets, *unseen) if in_good_standing(state, each)]
    good.sort(key=lambda each: -each.release)
    if state.active and state.active not in good:
        good.append(state.active)
    return [each for each in good if each.contract == contract]


def block_on(state: State, file: File, conditions: str) -> Block | None:
    """The file's last failure under these conditions, whether or not its wait is over."""
    return next((each for each in state.blocks if (each.file, each.conditions) == (file.sha256, conditions)), None)


def needs_consent(state: State, variant: SignedVariant) -> bool:
    """Whether the variant would void the app's enrolled templates, and the app has not agreed to that."""
    if state.space is None or variant.space is None:
        return False
    return variant.space not in (state.space, state.accepted_space) and state.space not in variant.cross_thresholds


def worth_keeping(state: State) -> list[ModelSet]:
    """The sets held, and newer ones that only missed a budget and may be tried again."""
    settled = state.active.release if state.active else -1
    missed = (each.set for each in state.blocks if each.verdict in _BUDGET_MISSES)
    return [*state.sets, *(each for each in missed if each.release > settled and in_good_standing(state, each))]


def without_previous(state: State) -> State:
    """Give up the previous set to make room for a new one, unless it is the way back from the active one."""
    return replace(state, previous=None) if state.active and in_good_standing(state, state.active) else state


def after_offer(state: State, offer: Offer, now: float) -> State:
    offered = [each.release for each in (offer.stable, offer.candidate) if each]
    if not offered:  # an empty offer pardons nothing
        return replace(
            state,
            withdrawn=tuple(sorted({*state.withdrawn, *offer.withdrawn}))[-MAX_WITHDRAWN:],
            denied=tuple(dict.fromkeys((*state.denied, *offer.denied)))[-MAX_DENIED:],
        )
    return replace(
        state,
        withdrawn=offer.withdrawn,
        denied=offer.denied[-MAX_DENIED:],
        pending=None if state.pending and _recalled(offer, state.pending) else state.pending,
        blocks=tuple(each for each in state.blocks if each.set.release in offered or each.period.left(now)),
        max_memory_mb=offer.max_memory_mb,
        max_p95_ms=offer.max_p95_ms,
    )


def after_check_in(state: State, failed: bool, pause_s: float, now: float) -> State:
    failures = state.failed_updates + 1 if failed else 0
    return replace(state, failed_updates=failures, pause=Period(now, pause_s) if pause_s else Period())


def after_manifest(state: State, manifest: Manifest) -> State:
    if manifest.min_release <= state.min_releases.get(manifest.contract_hash, 0):
        return state
    return replace(state, min_releases={**state.min_releases, manifest.contract_hash: manifest.min_release})


def after_key_removal(state: State, still_signed: dict[str, Manifest]) -> State:
    """Forget what a dropped key may have said. `still_signed` has the held manifests that still verify, by hash."""

    def judged(held: ModelSet | None) -> ModelSet | None:
        return held and replace(held, distrusted=held.manifest.sha256 not in still_signed)

    active, previous, pending = map(judged, (state.active, state.previous, state.pending))
    state = replace(state, active=active, previous=previous, pending=pending, min_releases={})
    for manifest in still_signed.values():
        state = after_manifest(state, manifest)
    return state


def has_had(state: State, release: int, verdict: Verdict) -> bool:
    """Whether an earlier trial of any of the release's variants ended in this verdict."""
    if verdict == "passed":
        return any(each.release == release and each.passed_on for each in state.sets)
    return any((each.set.release, each.verdict) == (release, verdict) for each in state.blocks)


def before_trial(state: State, file: File) -> State:
    return replace(state, attempts={**state.attempts, file.sha256: state.attempts.get(file.sha256, 0) + 1})


def after_failure(
    state: State, held: ModelSet, file: File, conditions: str, verdict: Verdict, reason: str, now: float
) -> State:
    """Block the file for a day, then twice as long each time. A first missed budget may be noise: it has no wait."""
    last = block_on(state, file, conditions)
    failures = last.failures + 1 if last else 1
    doublings = failures - (2 if verdict in _BUDGET_MISSES else 1)
    days = 0 if doublings < 0 else min(2 ** min(doublings, 30), MAX_BLOCK_DAYS)
    block = Block(file.sha256, held, conditions, verdict, reason, failures, Period(now, days * DAY_S))
    state = _without_record(state, file)
    pending = None if held.is_same(state.pending) else state.pending
    return replace(state, pending=pending, blocks=(*state.blocks, block)[-MAX_BLOCKS:])


def after_activation(state: State, held: ModelSet, variant: SignedVariant) -> State:
    """The set that was active becomes the previous one, unless it is no longer worth going back to."""
    others = (each for each in (state.active, state.previous) if each and not held.is_same(each))
    previous = next((each for each in others if each.contract == held.contract and in_good_standing(state, each)), None)
    if variant.space is not None and (state.space is None or variant.space == state.accepted_space):
        state = replace(state, space=variant.space, accepted_space=None)
    return replace(_without_record(state, variant.file), active=held, previous=previous, pending=None)


def after_use(state: State, release: int, variant: str, day: int, calls: int, slow_calls: float) -> State:
    """Add calls that began on `day`. Those of a day that is already judged count towards the open one."""
    if state.active and day > state.active.day:
        state = after_day(state, day)
    active = state.active
    if active is None or (active.release, active.variant) != (release, variant):
        return state
    totals = {"calls": active.calls + calls, "slow_calls": active.slow_calls + slow_calls}
    return replace(state, active=replace(active, day=max(day, active.day), **totals))


def after_day(state: State, today: int) -> State:
    """Judge the day that was open. Days without calls neither lengthen nor break a run of slow ones."""
    active = state.active
    if active is None or not active.calls or active.day == today:
        return state
    slow_days = active.slow_days + 1 if active.slow_calls >= SLOW_SHARE * active.calls else 0
    return replace(state, active=replace(active, day=today, calls=0, slow_calls=0, slow_days=slow_days))


def _recalled(by: State | Offer, held: ModelSet) -> bool:
    denied = any(each.variant == held.variant and each.release in (None, held.release) for each in by.denied)
    return denied or held.release in by.withdrawn


def _without_record(state: State, file: File) -> State:
    return replace(
        state,
        attempts={sha256: count for sha256, count in state.attempts.items() if sha256 != file.sha256},
        blocks=tuple(each for each in state.blocks if each.file != file.sha256),
    )
