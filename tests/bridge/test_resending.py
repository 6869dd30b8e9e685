"""A report is sent again only if the server certainly did not take it."""

import socket
import threading
from contextlib import closing

import msgspec
import pytest

from shrinkship_bridge.local.cache import Cache
from shrinkship_bridge.update import send_reports
from shrinkship_bridge.update.transport import Transport
from tests.bridge.app import X


def answer_reports(proxy, status):
    def spoil(exchange):
        if exchange.request_body:
            exchange.status = status

    proxy.spoil = spoil


def kinds_sent(proxy):
    posts = [msgspec.json.decode(each.request_body) for each in proxy.exchanges if each.request_body]
    return [report["kind"] for post in posts for report in post["reports"]]


@pytest.mark.parametrize(("status", "times"), [(503, 2), (502, 1)])
def test_a_refused_trial_report_waits_for_the_next_update(app, proxy, status, times):
    app.publish()
    answer_reports(proxy, status)
    model = app.open()
    assert model.update().status == "activated"
    proxy.spoil = None
    assert [model.update().status for _ in range(2)] == ["current"] * 2
    assert kinds_sent(proxy) == ["trial"] * times


def test_refused_usage_comes_back_as_one_report_with_the_use_since(app, proxy):
    app.publish()
    model = app.installed()
    model.run(X)
    app.next_day()
    answer_reports(proxy, 429)
    model.update()
    assert kinds_sent(proxy) == ["trial", "usage"]
    proxy.spoil, proxy.exchanges = None, []
    for _ in range(3):
        model.run(X)
        model.update()
    assert kinds_sent(proxy) == ["usage"]


@pytest.mark.parametrize("fault", ["no connection", "cancelled", "full disk"])
def test_a_report_that_never_left_is_kept(app, proxy, monkeypatch, fault):
    app.publish()
    answer_reports(proxy, 503)
    model = app.installed()
    proxy.spoil, proxy.exchanges = None, []

    def fail(*_):
        raise OSError(fault)

    with monkeypatch.context() as patch:
        if fault == "full disk":
            patch.setattr(Cache, "save_journal", fail)
            assert model.update().status == "current"
        else:
            (cancel := threading.Event()).set()
            patch.setattr(socket, "getaddrinfo", fail)
            with closing(Transport(proxy.url, False, 30, cancel if fault == "cancelled" else None)) as transport:
                send_reports.send_trials(model._context, transport, "")
    assert kinds_sent(proxy) == []
    model.update()
    assert len(proxy.reports("trial")) == 1
