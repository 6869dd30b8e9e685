"""Turn the journal into reports, and send each at most once."""

import contextlib
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from shrinkship_bridge.errors import NetworkError
from shrinkship_bridge.report import Report, Reports
from shrinkship_bridge.settings import Settings
from shrinkship_bridge.transport import Transport
from shrinkship_bridge.usage import close_days, usage_report


def send_usage(settings: Settings, transport: Transport, profile: str) -> None:
    """Report the days that are over."""
    cache = settings.cache
    with cache.editing():
        journal, closed = close_days(cache.journal(), settings.clock.today())
        if journal != cache.journal():
            cache.save_journal(journal)
        budget = settings.latency_budget(cache.state())
    _post(settings, transport, [usage_report(each, settings.model, profile, budget) for each in closed])


def send_trials(settings: Settings, transport: Transport, profile: str) -> None:
    with settings.cache.editing():
        journal = settings.cache.journal()
        if journal.trials:
            settings.cache.save_journal(replace(journal, trials=()))
    _post(settings, transport, [replace(each, profile=profile) for each in journal.trials])


def _post(settings: Settings, transport: Transport, reports: Sequence[Report]) -> None:
    """Reports have left the journal by now. With no identifier the server could not tell a resend from a new one."""
    if reports:
        body = msgspec.json.encode(Reports(settings.config.app_key, tuple(reports)))
        with contextlib.suppress(NetworkError):
            transport.post(f"{settings.config.server.rstrip('/')}/v1/reports", body)
