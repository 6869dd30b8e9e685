"""Turn the journal into reports, of which each counts at most once."""

import contextlib
import threading
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from shrinkship_bridge.errors import Deferred, NetworkError
from shrinkship_bridge.local.context import ModelContext
from shrinkship_bridge.protocol.report import Report, Reports
from shrinkship_bridge.rules.journal import Journal, close_days, usage_report, with_unsent
from shrinkship_bridge.update.transport import Transport

_NOT_TAKEN = (408, 429, 503)


def may_send_again(sent: bool, status: int | None) -> bool:
    """Whether the server certainly did not take the reports. They have no identifier, so it would count a repeat."""
    return not sent or status in _NOT_TAKEN


def send_usage(context: ModelContext, transport: Transport, profile: str) -> None:
    """Report the days that are over."""

    def take_out(journal: Journal) -> tuple[Journal, Journal]:
        rest, closed = close_days(journal, context.clock.today())
        return rest, Journal(usage=tuple(closed))

    _send(context, transport, profile, take_out)


def send_trials(context: ModelContext, transport: Transport, profile: str) -> None:
    _send(context, transport, profile, lambda journal: (replace(journal, trials=()), Journal(journal.trials)))


def _send(
    context: ModelContext, transport: Transport, profile: str, take_out: Callable[[Journal], tuple[Journal, Journal]]
) -> None:
    """Reports leave the journal before they are sent, so a process that is killed cannot send one twice."""
    cache = context.cache
    if transport.post_failed or take_out(waiting := cache.journal())[0] == waiting:
        return
    with contextlib.suppress(OSError, Deferred):  # reports decide nothing about the update
        with cache.editing():
            rest, taken = take_out(cache.journal())
            cache.save_journal(rest)
        budget = context.latency_budget(cache.state())
        reports: tuple[Report, ...] = (
            *(replace(each, profile=profile) for each in taken.trials),
            *(usage_report(each, context.model, profile, budget) for each in taken.usage),
        )
        if reports and _post(context, transport, reports):
            with cache.editing():
                cache.save_journal(with_unsent(cache.journal(), taken))


def _post(context: ModelContext, transport: Transport, reports: tuple[Report, ...]) -> bool:
    """Returns whether the reports are to be sent again."""
    body, sent = msgspec.json.encode(Reports(context.config.app_key, reports, all_bytes=True)), threading.Event()
    try:
        transport.post(f"{context.config.server.rstrip('/')}/v1/reports", body, sent.set)
    except NetworkError as error:
        return may_send_again(sent.is_set(), error.status)
    except Deferred:
        return may_send_again(sent.is_set(), None)
    return False
