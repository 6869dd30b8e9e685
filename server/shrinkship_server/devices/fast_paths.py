"""Check-ins and reports, answered on the event loop, since a thread and Flask's routing would be most of their cost.

Only the usual case is answered here. For any other, these return None, and the same route in Flask handles it.
"""

import asyncio
import functools
import re
from collections.abc import Awaitable

from shrinkship_bridge.protocol.report import Reports
from shrinkship_server.bodies import parse_json
from shrinkship_server.devices.commits import Group, Outcome
from shrinkship_server.devices.routes import FAILURES, MAX_REPORTS_BYTES, Devices, offer_as_sent
from shrinkship_server.http_server.answers import Answer, refusal
from shrinkship_server.http_server.requests import Request

_CHECK_IN = re.compile("/v1/offers/([^/]{1,64})/([^/]{1,64})/([^/]+)")
_REPORTED = {Outcome.STORED: Answer(204, [])} | {outcome: refusal(*each) for outcome, each in FAILURES.items()}


async def check_in(devices: Devices, request: Request) -> Answer | None:
    if request.method != "GET" or not (parts := _CHECK_IN.fullmatch(request.path)):
        return None
    try:
        return _offer_answer(devices.zipped_offer(*parts.groups()), request.headers.get(b"accept-encoding", b""))
    except Exception:
        return None


async def report(devices: Devices, request: Request) -> Answer | None:
    if request.method != "POST" or not request.complete or len(request.body) > MAX_REPORTS_BYTES:
        return None
    try:
        group = devices.intake.accept_known(parse_json(request.body, Reports))
    except Exception:
        return None
    return _REPORTED[await _outcome(group) if group else Outcome.STORED]


@functools.lru_cache(512)  # many profiles get the same offer
def _offer_answer(zipped: bytes, accepted: bytes) -> Answer:
    return Answer(200, *offer_as_sent(zipped, accepted.decode("latin-1")))


@functools.lru_cache(1)  # one thread waits for all the requests of a group
def _outcome(group: Group) -> Awaitable[Outcome]:
    return asyncio.get_running_loop().run_in_executor(None, group.wait)
