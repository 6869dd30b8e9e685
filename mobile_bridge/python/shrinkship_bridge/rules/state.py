"""`state.json`: what a device holds and remembers about one model. `transitions` has each change to it. No I/O."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from shrinkship_bridge.protocol.basics import FORMAT, Count, File, Name, Sha256
from shrinkship_bridge.protocol.manifest import SignedVariant
from shrinkship_bridge.protocol.offer import Denied, Offer
from shrinkship_bridge.protocol.profile import Profile
from shrinkship_bridge.protocol.report import Verdict

MAX_DEATHS = 2
# A model that hangs is only ever ended by its user, so orderly exits have a limit too.
MAX_ATTEMPTS = 8
MAX_SLOW_DAYS = 3
BUDGET_MISSES = ("slow", "memory")
_CRASH_RETRIES = 2
_CRASH_RETRY_WAITS_S = (0, 60, 240, 960, 3600)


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
    It is `distrusted` once the app no longer trusts any key that signed it, and `foreign` if it may have come
    from a server that the app no longer uses.
    `selected_for` is the tier and budgets under which it was chosen. During `stay` the device does not go back to the
    variant that it left for being slow in use.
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
    foreign: bool = False
    selected_for: str = ""
    stay: Period = Period()

    def is_same(self, other: "ModelSet | None") -> bool:
        return other is not None and (other.manifest, other.variant) == (self.manifest, self.variant)


class Block(Struct, frozen=True):
    """A file that failed its trial. The block holds only under the same `conditions`: runtime and budgets."""

    file: Sha256
    set: ModelSet
    conditions: str
    verdict: Verdict
    reason: str
    failures: Count
    period: Period

    @property
    def may_pass_later(self) -> bool:
        """Whether the same trial could pass at a quieter moment."""
        return self.verdict in BUDGET_MISSES or (self.verdict == "crashed" and self.failures <= _CRASH_RETRIES)


class OnTrial(Struct, frozen=True):
    """The trial that the process `pid` began `at` that time, and has not ended."""

    file: Sha256
    pid: Count
    at: float


class State(Struct, frozen=True, kw_only=True):
    """`secret` decides the device's cohorts, and never leaves it. `keys` are the hashes of the keys last trusted.

    `origin` stands for the server that all this came from, and `foreign_bundle` is the manifest that the app bundled
    when that last changed. `attempts` counts each file's trials that began and never ended, and `orderly_exits` those
    of them in which the app was closed. `min_releases` is by contract. `space` is the embedding space of the app's
    templates, and `accepted_space` one that the app has agreed to move to.
    `withdrawn`, `denied`, `tier` and the budgets are from the last offer. `pause` is a wait that the server asked for.
    """

    secret: Sha256
    origin: Sha256 | None = None
    foreign_bundle: Sha256 | None = None
    active: ModelSet | None = None
    previous: ModelSet | None = None
    pending: ModelSet | None = None
    attempts: dict[Sha256, Count] = {}
    orderly_exits: dict[Sha256, Count] = {}
    on_trial: OnTrial | None = None
    blocks: tuple[Block, ...] = ()
    keys: tuple[Sha256, ...] = ()
    min_releases: dict[Sha256, Count] = {}
    withdrawn: tuple[Count, ...] = ()
    denied: tuple[Denied, ...] = ()
    tier: Name | None = None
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


def budgets_text(state: State, profile: Profile) -> str:
    budgets = with_budgets(state, profile)
    return f"mb={budgets.max_memory_mb or 0:g},ms={budgets.max_p95_ms or 0:g}"


def selection_terms(state: State, profile: Profile) -> str:
    """What a set's `selected_for` is compared with."""
    return f"{state.tier or ''},{budgets_text(state, profile)}"


def is_recalled(by: State | Offer, held: ModelSet) -> bool:
    """Whether its release is withdrawn or its variant is denied."""
    denied = any(each.variant == held.variant and each.release in (None, held.release) for each in by.denied)
    return denied or held.release in by.withdrawn


def is_allowed(state: State, held: ModelSet) -> bool:
    """Whether a set may run: it is not recalled, below `min_release`, or signed only by a dropped key."""
    lowest = state.min_releases.get(held.contract, 0)
    return held.release >= lowest and not is_recalled(state, held) and not held.distrusted


def must_leave(state: State, running: ModelSet) -> bool:
    """Whether the device has to stop running a set as soon as it has another. The state's record of it is newer."""
    records = (each for each in (state.active, state.previous) if each and running.is_same(each))
    return not is_allowed(state, next(records, running))


def waives_consent(state: State, contract: str) -> bool:
    """Whether the active set has been recalled. A change of key or server is no reason to void the templates."""
    return state.active is not None and state.active.contract == contract and is_recalled(state, state.active)


def run_order(state: State, contract: str, bundled: Sequence[ModelSet]) -> list[ModelSet]:
    """The sets to run, best first. The active one is the last resort even if withdrawn, as it beats having none."""
    seen = [(held.manifest, held.variant) for held in state.sets]
    unseen = [
        replace(each, foreign=each.manifest.sha256 == state.foreign_bundle)
        for each in bundled
        if (each.manifest, each.variant) not in seen
    ]
    good = [each for each in (*state.sets, *unseen) if is_allowed(state, each)]
    good.sort(key=lambda each: (each.foreign, -each.release))
    if state.active and state.active not in good:
        good.append(state.active)
    return [each for each in good if each.contract == contract]


def block_on(state: State, file: File, conditions: str) -> Block | None:
    """The file's last failure under these conditions, whether or not its wait is over."""
    return next((each for each in state.blocks if (each.file, each.conditions) == (file.sha256, conditions)), None)


def crash_retries(state: State, contract: str, now: float) -> list[ModelSet]:
    """The sets that a device with nothing else to run tries again, though its process died in their trials.

    A user or the system may have ended it. The waits give an app that does crash the time to fetch another model.
    """

    def is_due(block: Block) -> bool:
        wait_s = _CRASH_RETRY_WAITS_S[min(block.failures, len(_CRASH_RETRY_WAITS_S)) - 1]
        return block.verdict == "crashed" and not Period(block.period.start, wait_s).left(now)

    due = (each.set for each in state.blocks if is_due(each) and each.set.contract == contract)
    return [each for each in due if is_allowed(state, each) or each.is_same(state.active)]


def unfinished_verdict(state: State, file: File) -> Verdict | None:
    """The verdict on a file whose trials keep not ending, or None while it gets another."""
    attempts = state.attempts.get(file.sha256, 0)
    crashed_before = any((each.file, each.verdict) == (file.sha256, "crashed") for each in state.blocks)
    if attempts - state.orderly_exits.get(file.sha256, 0) >= (1 if crashed_before else MAX_DEATHS):
        return "crashed"
    return "slow" if attempts >= MAX_ATTEMPTS else None


def stale_space(enrolled: str | None, variant: SignedVariant) -> str | None:
    """The space of the `enrolled` templates, if the variant's outputs cannot be matched with them."""
    matches = variant.space in (None, enrolled) or enrolled in variant.cross_thresholds
    return None if matches else enrolled


def needs_consent(state: State, variant: SignedVariant) -> bool:
    """Whether the variant would void the app's enrolled templates, and the app has not agreed to that."""
    return stale_space(state.space, variant) is not None and variant.space != state.accepted_space


def had_verdict(state: State, release: int, verdict: Verdict) -> bool:
    """Whether an earlier trial of any of the release's variants ended in this verdict."""
    if verdict == "passed":
        return any(each.release == release and each.passed_on for each in state.sets)
    return any((each.set.release, each.verdict) == (release, verdict) for each in state.blocks)


def sets_to_keep(state: State) -> list[ModelSet]:
    """The sets held, and those that failed but may be tried again."""
    active = state.active
    failed = (each.set for each in state.blocks if each.may_pass_later or (each.verdict == "crashed" and not active))
    wanted = (each for each in failed if not active or each.release >= active.release)
    return [*state.sets, *(each for each in wanted if is_allowed(state, each))]
