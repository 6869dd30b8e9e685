import pytest

from shrinkship_bridge.errors import NetworkError
from shrinkship_bridge.update.transport import FILE_REDIRECTS, Transport
from tests.bridge.proxy import proxying


def redirect_to(proxy, location):
    def spoil(exchange):
        exchange.status, exchange.headers, exchange.body = 307, {"Location": location}, b""

    proxy.spoil = spoil


def test_a_device_updates_through_redirected_files(app, proxy, server):
    app.publish()

    def spoil(exchange):
        if "/files/" in exchange.path:
            exchange.status, exchange.headers, exchange.body = 307, {"Location": server.url + exchange.path}, b""

    proxy.spoil = spoil
    assert app.installed().release == 1
    assert sum(exchange.status == 307 for exchange in proxy.exchanges) >= 2


def test_a_redirect_obeys_the_rule_on_plain_http(server):
    with proxying(server.url) as near, proxying(server.url) as far:
        redirect_to(near, far.url.replace("http:", "ftp:"))
        with pytest.raises(NetworkError, match="is refused"):
            Transport(near.url, False, 30).get(f"{near.url}/health", 100, FILE_REDIRECTS)
        assert far.exchanges == []


@pytest.mark.parametrize(("location", "reason", "asked"), [("/health", "status 307", 4), ("http://[", "valid URL", 1)])
def test_a_redirect_that_leads_nowhere_fails(server, location, reason, asked):
    with proxying(server.url) as proxy:
        redirect_to(proxy, location)
        with pytest.raises(NetworkError, match=reason):
            Transport(proxy.url, False, 30).get(f"{proxy.url}/health", 100, FILE_REDIRECTS)
        assert len(proxy.exchanges) == asked


@pytest.mark.parametrize(
    ("location", "named"),
    [
        ("https://new.example:8443/models/v1/offers/m/c/chip=x?token=secret", "https://new.example:8443/models"),
        ("https://user:secret@new.example/login/secret#secret", "https://new.example"),
        ("https://new.example?to=/v1/secret", "https://new.example"),
        ("/moved/v1/reports", "/moved"),
        ("https://new\x1b.example/secret", "status 307"),
        ("http://[", "status 307"),
    ],
)
def test_a_moved_server_is_named_with_no_secret(proxy, location, named):
    redirect_to(proxy, location)
    transport, url = Transport(proxy.url, False, 30), f"{proxy.url}/health"
    for ask in (lambda: transport.get(url, 100), lambda: transport.post(url, b"{}")):
        with pytest.raises(NetworkError) as raised:
            ask()
        assert str(raised.value).endswith(named)
    assert len(proxy.exchanges) == 2
