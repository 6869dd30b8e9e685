"""The shipped config in real nginx, in front of a real server."""

import gzip
import hashlib
import json
import re
import socket
import ssl
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import msgspec
import numpy as np
import pytest
import urllib3

from shrinkship.client import Client
from shrinkship_bridge import Bridge
from shrinkship_bridge.protocol.report import Reports, UsageReport
from shrinkship_registry.errors import AccessError
from shrinkship_server.processes.port import LOOPBACK, free_address
from tests.deploy.image import eventually
from tests.deploy.nginx import nginx
from tests.deploy.tap import tapping
from tests.families import CONTRACT, make_family
from tests.servers import phone, serving

PHONE, FORWARDED = "127.0.0.77", "203.0.113.77"  # the first is a second loopback address, to tell from the server's


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with serving(folder) as server:
        server.ship("digits", make_family(folder / "v1"))
        yield server


@pytest.fixture
def tap(server):
    with tapping(server.url) as tap:
        yield tap


@pytest.fixture
def proxy(tap, tmp_path, monkeypatch):
    with nginx(tmp_path / "nginx", [tap.url], limited=True) as proxy:
        monkeypatch.setenv("SSL_CERT_FILE", str(proxy.certificate))
        yield proxy


@pytest.fixture(scope="module")
def report(server):
    about = {"model": "digits", "contract": CONTRACT.hash, "release": 1, "variant": "small"}
    usage = UsageReport(profile=phone(chip="rarechip").to_segment(), samples=(50,) * 16, **about)
    app_key = server.client.device_config(["digits"], trusted_keys=server.signing_key).app_key
    return msgspec.json.encode(Reports(app_key, (usage,)))


def offer_path(model="digits", **profile):
    return f"/v1/offers/{model}/{CONTRACT.hash}/{phone(**profile).to_segment()}"


def get(proxy, path, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return proxy.http.request("GET", proxy.url + path, headers=headers, decode_content=False)


def post(proxy, body):
    return proxy.http.request("POST", f"{proxy.url}/v1/reports", body=body)


@contextmanager
def connected(proxy):
    context = ssl.create_default_context(cafile=proxy.certificate)
    plain = socket.create_connection((LOOPBACK, proxy.port), 30, (PHONE, 0))
    with context.wrap_socket(plain, server_hostname=LOOPBACK) as connection:
        yield connection


def head(method, path, *headers):
    return "\r\n".join([f"{method} {path} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode()


def flood(proxy, request, count):
    """The answers to `count` requests, sent down one connection as fast as it takes them."""
    answers = b""
    with connected(proxy) as connection:
        for _ in range(count // 50):
            connection.sendall(request * 50)
            batch = b""
            while batch.count(b"HTTP/1.1 ") < 50:
                batch += connection.recv(1 << 16) or pytest.fail("nginx closed the connection")
            answers += batch
    return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", answers)], answers


def test_a_publisher_and_a_bridge_work_over_tls(server, proxy, tap, tmp_path):
    client = Client(proxy.url, server.token)
    for version in (1, 2):
        family = make_family(tmp_path / f"v{version}", version + 10)
        release = client.publish("words", family, signing_key=server.signing_key, quiet=True)
    client.rollout("words", release)
    assert client.download("words", release).record == family.record
    config = tmp_path / "device.json"
    config.write_bytes(msgspec.json.encode(client.device_config(["words"], trusted_keys=server.signing_key)))
    model = Bridge.from_config(config, cache_dir=tmp_path / "phone").model("words")
    model.update()
    assert model.release == 2
    assert model.run(np.zeros((1, 64), "f"))[0].shape == (1, 10)
    assert b'"kind":"trial"' in tap.sent
    assert tap.sent.count(b" HTTP/1.1\r\n") > 2 * tap.connections  # they are kept alive


def test_plain_http_is_refused(proxy, tap):
    answer = urllib3.request("GET", f"http://{LOOPBACK}:{proxy.port}/health")
    assert (answer.status, answer.json(), tap.sent) == (400, {"error": "the request is not valid HTTPS"}, b"")


def test_an_offer_is_fetched_once_in_gzip_and_once_plain_however_it_is_asked_for(proxy, tap):
    plain = get(proxy, offer_path()).data
    assert json.loads(plain)["stable"]["release"] == 1
    for accepted in ("gzip", "br, GZIP", "deflate, gzip;q=0.5"):
        assert gzip.decompress(get(proxy, offer_path(), Accept_Encoding=accepted).data) == plain
    for accepted in ("identity", "br", "gzip;q=0", "gzip; q=0.00, br"):
        answer = get(proxy, f"{offer_path()}?fresh={len(accepted)}", Accept_Encoding=accepted, Cache_Control="no-cache")
        assert (answer.data, answer.headers["Vary"]) == (plain, "Accept-Encoding")
    assert tap.sent.count(b"GET ") == 2
    assert get(proxy, offer_path(ram_mb=8192)).json()["tier"] == "flagship"


def test_phones_that_ask_for_a_new_offer_together_cause_one_request(proxy, tap):
    tap.delay(0.2)
    with ThreadPoolExecutor(8) as pool:
        assert {answer.status for answer in pool.map(lambda _: get(proxy, offer_path()), range(8))} == {200}
    assert tap.sent.count(b"GET ") == 1


def test_a_withdrawal_shows_once_the_offer_expires_and_an_expired_offer_is_never_served(server, proxy, tap, tmp_path):
    def expire_at_once(data):
        return data.replace(b"max-age=60", b"max-age=01")

    for version in (1, 2):
        server.ship("faces", make_family(tmp_path / f"v{version}", version + 20))
    tap.answer = expire_at_once
    paths = [offer_path("faces", speed=speed) for speed in (10, 11)]
    assert [get(proxy, path).json()["withdrawn"] for path in paths] == [[], []]
    tap.reset()
    first = get(proxy, offer_path("faces", speed=12))
    server.client.rollback("faces")
    time.sleep(2.1)
    kept = get(proxy, offer_path("faces", speed=12))
    assert (kept.data, kept.headers["Date"]) == (first.data, first.headers["Date"])  # a CDN can tell its age
    tap.delay(0.2)
    with ThreadPoolExecutor(4) as pool:  # not even while another request is fetching the new one
        assert [answer.json()["withdrawn"] for answer in pool.map(get, [proxy] * 4, [paths[0]] * 4)] == [[2]] * 4
    tap.answer = lambda data: b""
    answer = get(proxy, paths[1])
    assert (answer.status, answer.headers["Retry-After"]) == (502, "30")
    assert answer.json() == {"error": "no replica answered; try again later"}


def test_an_offer_whose_file_nginx_holds_open_still_expires_and_its_successor_is_cached(server, proxy, tap, tmp_path):
    def ask():  # down one connection, so that the worker that holds the file answers
        answer = get(proxy, offer_path("held"))
        return answer.headers["X-Cache"], answer.json()["withdrawn"]

    for version in (1, 2):
        server.ship("held", make_family(tmp_path / f"v{version}", version + 30))
    tap.answer = lambda data: data.replace(b"max-age=60", b"max-age=03")
    assert [ask(), ask()] == [("MISS", []), ("HIT", [])]
    tap.reset()
    server.client.rollback("held")
    time.sleep(4.1)
    assert [ask(), ask()] == [("EXPIRED", [2]), ("HIT", [2])]


@pytest.mark.parametrize("embedded", [True, False], ids=["from a folder", "from a private store"])
def test_ranges_of_a_file_come_from_one_fetch(tmp_path, embedded):
    with serving(tmp_path, embedded=embedded) as server, tapping(server.url) as tap:
        server.ship("digits", make_family(tmp_path / "v1"))
        with nginx(tmp_path / "nginx", [tap.url]) as proxy:
            check_ranges(server.offer("digits").stable.patches[0].file, proxy, tap)


def check_ranges(file, proxy, tap):
    path = f"/v1/files/{file.sha256}"
    rest, whole = get(proxy, path, Range="bytes=10-"), get(proxy, path)
    assert hashlib.sha256(whole.data).hexdigest() == file.sha256
    assert (rest.status, rest.data) == (206, whole.data[10:])
    assert "immutable" in whole.headers["Cache-Control"]
    assert get(proxy, path, Range="bytes=3-5", If_Range=whole.headers["ETag"]).data == whole.data[3:6]
    assert get(proxy, path, Range="bytes=3-5", If_Range='"other"').data == whole.data
    assert get(proxy, path, If_None_Match=whole.headers["ETag"]).status == 304
    assert get(proxy, path, Range=f"bytes={file.size}-").status == 416
    assert tap.sent.count(b"GET ") == 1


def test_a_link_to_a_public_bucket_is_passed_to_the_phone_and_not_kept(server, proxy, tap):
    tap.answer = lambda data: data.replace(b"location: http://", b"location: https://")
    for _ in range(2):
        answer = get(proxy, f"/v1/files/{server.offer('digits').stable.manifest.sha256}")
        assert answer.status == 307
        assert re.match(f"https://{LOOPBACK}:.*X-Amz-Signature=", answer.headers["Location"])
    assert tap.sent.count(b"GET ") == 2


def test_a_missing_file_and_a_private_one_are_not_cached(server, proxy, tap):
    teacher = hashlib.sha256(b"private weights 1").hexdigest()
    for _ in range(2):
        assert get(proxy, f"/v1/files/{teacher}").status == 404
        assert get(proxy, f"/v1/admin/blobs/{teacher}", Authorization=f"Bearer {server.token}").status == 200
        assert get(proxy, f"/v1/admin/blobs/{teacher}").status == 401
    assert tap.sent.count(b"GET ") == 6


def test_a_carriers_burst_is_served_and_a_flood_is_told_when_to_come_back(proxy):
    statuses, answers = flood(proxy, head("GET", offer_path()), 6000)
    assert set(statuses[:2000]) == {200}
    assert set(statuses) == {200, 429}
    assert b'Retry-After: 30\r\n\r\n{"error":"too many requests from this address; try again later"}' in answers
    assert get(proxy, offer_path()).status == 200  # from another address


def test_only_a_named_load_balancer_can_say_whose_request_it_is(tap, tmp_path):
    for behind, last in ((PHONE, 200), ("127.0.0.99", 429)):
        with nginx(tmp_path / behind, [tap.url], limited=True, behind=behind) as proxy:
            seen = [flood(proxy, head("GET", offer_path(), f"X-Forwarded-For: 203.0.113.{n}"), 2000) for n in range(3)]
        assert max(seen[-1][0]) == last


def test_half_sent_reports_never_reach_the_server(proxy, tap, report):
    with connected(proxy) as slow:
        slow.sendall(head("POST", "/v1/reports", f"Content-Length: {len(report)}") + report[:-1])
        assert get(proxy, "/health").status == 200
        assert b"POST" not in tap.sent
        slow.sendall(report[-1:])
        assert slow.recv(12) == b"HTTP/1.1 204"


@pytest.mark.parametrize(
    ("method", "path", "limit"),
    [("POST", "/v1/reports", 64 << 10), ("POST", "/v1/admin/tokens", 4 << 20), ("PUT", "/v1/admin/blobs/0", 16 << 30)],
)
def test_a_body_is_asked_for_at_its_limit_and_refused_past_it(proxy, method, path, limit):
    for size, expected in ((limit, b"HTTP/1.1 100"), (limit + 1, b'{"error":"the body is over the limit"}')):
        with connected(proxy) as connection:
            connection.sendall(head(method, path, f"Content-Length: {size}", "Expect: 100-continue"))
            assert expected in connection.recv(4096)


def test_an_upload_reaches_the_server_while_it_is_still_being_sent(server, proxy, tap):
    data = np.random.default_rng(0).bytes(8 << 20)
    path, token = f"/v1/admin/blobs/{hashlib.sha256(data).hexdigest()}", f"Bearer {server.token}"
    with connected(proxy) as connection:
        connection.sendall(head("PUT", path, f"Content-Length: {len(data)}", f"Authorization: {token}") + data[:-1])
        eventually(lambda: len(tap.sent) > len(data) // 2)
        connection.sendall(data[-1:])
        assert connection.recv(11) == b"HTTP/1.1 20"
    assert get(proxy, path, Authorization=token).data == data


def test_an_upload_with_a_wrong_token_gets_the_servers_refusal(server, proxy):
    with connected(proxy) as connection:
        connection.sendall(head("PUT", f"/v1/admin/blobs/{'0' * 64}", f"Content-Length: {1 << 30}") + bytes(1000))
        assert connection.recv(12) == b"HTTP/1.1 401"
    with pytest.raises(AccessError):
        Client(proxy.url, "wrong" * 8).models()


def test_a_publish_may_take_longer_than_any_other_request(server, proxy, tap):
    tap.delay(31)
    with ThreadPoolExecutor() as pool:
        page = pool.submit(get, proxy, "/dashboard/login")
        draft = proxy.http.request("POST", f"{proxy.url}/v1/admin/models/digits/releases", body=b"{}")
    assert (page.result().status, draft.status) == (504, 401)


def test_a_report_whose_answer_is_lost_is_not_sent_again_but_a_check_in_is(server, tap, tmp_path, report):
    tap.answer = lambda data: b""
    with tapping(server.url) as other, nginx(tmp_path, [tap.url, other.url]) as proxy:
        statuses = Counter(post(proxy, report).status for _ in range(6))
        assert statuses == {502: tap.sent.count(b"POST "), 204: other.sent.count(b"POST ")}
        assert {get(proxy, offer_path(speed=speed)).status for speed in range(6)} == {200}
    assert b"GET " in tap.sent


def test_a_report_goes_to_another_replica_if_the_first_never_got_it(tap, tmp_path, report):
    with nginx(tmp_path, [f"http://{LOOPBACK}:{free_address(LOOPBACK, 0)[1]}", tap.url]) as proxy:
        assert [post(proxy, report).status for _ in range(6)] == [204] * 6
    assert tap.sent.count(b"POST ") == 6


def test_a_report_that_reached_no_replica_may_be_sent_again(tmp_path, report):
    with nginx(tmp_path, [f"http://{LOOPBACK}:{free_address(LOOPBACK, 0)[1]}" for _ in range(2)]) as proxy:
        answer = post(proxy, report)
    assert (answer.status, answer.headers["Retry-After"]) == (503, "30")
    assert answer.json() == {"error": "no replica could be reached; try again later"}


@pytest.mark.parametrize("status", [500, 503])
def test_a_replicas_word_on_a_report_is_passed_on_and_no_other_replica_is_tried(server, tap, tmp_path, report, status):
    with tapping(server.url) as other, nginx(tmp_path, [tap.url, other.url]) as proxy:
        tap.answer = other.answer = lambda data: b"HTTP/1.1 %d Failed\r\nContent-Length: 0\r\n\r\n" % status
        assert post(proxy, report).status == status
    assert (tap.sent + other.sent).count(b"POST ") == 1


def test_a_report_is_not_called_unsent_if_one_of_the_replicas_tried_got_it(tap, tmp_path, report):
    tap.answer = lambda data: b""
    with nginx(tmp_path, [f"http://{LOOPBACK}:{free_address(LOOPBACK, 0)[1]}", tap.url]) as proxy:
        assert [post(proxy, report).status for _ in range(4)] == [502] * 4
    assert tap.sent.count(b"POST ") == 4


@pytest.mark.parametrize(
    "path", ["/metrics", "/ready", "//metrics", "/v1/../metrics", "/v1/offers/..%2f..%2f%6detrics"]
)
def test_metrics_and_readiness_are_not_public(proxy, tap, path):
    with connected(proxy) as connection:
        connection.sendall(head("GET", path))
        assert connection.recv(12) == b"HTTP/1.1 404"
    assert not tap.sent


def test_the_dashboards_cookie_is_secure_and_its_forms_need_their_token(server, proxy):
    assert get(proxy, "/dashboard").headers["Location"] == f"{proxy.url}/dashboard/"
    page = get(proxy, "/dashboard/login", X_Forwarded_Proto="http")
    assert "; Secure" in page.headers["Set-Cookie"]

    def log_in(**fields):
        url, cookie = f"{proxy.url}/dashboard/login", page.headers["Set-Cookie"].partition(";")[0]
        headers = {"Cookie": cookie, "Referer": url}
        return proxy.http.request("POST", url, fields=fields, headers=headers, encode_multipart=False)

    assert log_in(token=server.token).status in (400, 403)
    answer = log_in(token=server.token, csrf_token=re.search(rb'"csrf_token" value="([^"]+)', page.data)[1])
    assert b"digits" in get(proxy, "/dashboard/", Cookie=answer.headers["Set-Cookie"].partition(";")[0]).data


def test_no_address_goes_upstream_and_no_log_holds_an_address_a_profile_or_a_time(tap, tmp_path, report):
    told = [f"{name}: {FORWARDED}" for name in ("X-Forwarded-For", "Forwarded", "CF-Connecting-IP", "User-Agent")]
    path = offer_path(chip="rarechip")

    def send(request):
        with connected(proxy) as connection:
            connection.sendall(request)
            return int(connection.recv(12)[-3:])

    with nginx(tmp_path, [tap.url], limited=True) as proxy:
        assert send(head("GET", path, *told)) == 200
        assert send(head("POST", "/v1/reports", f"Content-Length: {len(report)}", *told) + report) == 204
        assert send(head("GET", "/v1/admin/me", *told)) == 401
        assert send(head("GET", f"/v1/files/{'0' * 64}", *told)) == 404
        # Each of the rest makes nginx write an error with the address.
        assert send(head("POST", path, "Content-Length: 0", *told)) == 403
        assert send(head("POST", "/v1/reports", "Content-Length: 999999", *told)) == 413
        assert send(b"nonsense\r\n\r\n") == 400
        with socket.create_connection((LOOPBACK, proxy.port), 30, (PHONE, 0)) as plain, suppress(ConnectionError):
            plain.sendall(b"\x16\x03\x01\x00\x04nope")
            plain.recv(100)
        tap.answer = lambda data: b""
        assert send(head("GET", offer_path(chip="rarechip", speed=3), *told)) == 502
        assert 429 in flood(proxy, head("GET", path, *told), 6000)[0]
    log = proxy.log.read_text()
    assert not re.search(f"{PHONE}|{FORWARDED}".encode(), tap.sent)
    assert not re.search(rf"{PHONE}|{FORWARDED}|rarechip|\d\d:\d\d|\d{{9}}", log)
    lines = {(line["route"], line["status"]) for line in map(json.loads, log.splitlines())}
    assert lines == {("admin", "401"), ("offers", "502"), ("offers", "429")}
