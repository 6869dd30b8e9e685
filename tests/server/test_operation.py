"""A real server with stalled clients, with several workers, and as it stops."""

import json
import logging
import socket
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import msgspec
import psutil
import pytest
import urllib3
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from shrinkship_bridge import Bridge
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.report import Reports, UsageReport
from shrinkship_registry.registry import Registry
from shrinkship_server.app import create_app
from shrinkship_server.bodies import MAX_DEPTH, check_nesting
from shrinkship_server.catalogue import Catalogue, offer_cache
from shrinkship_server.monitoring import logs
from shrinkship_server.processes.port import LOOPBACK, free_address, url_of
from tests.families import CONTRACT, make_family
from tests.servers import phone, serving
from tests.stalls import Stalls, log_in, requests_that_stall


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), embedded=True) as server:
        server.ship("digits", make_family(tmp_path_factory.mktemp("family")))
        yield server


@pytest.fixture(scope="module")
def report(server):
    about = {"model": "digits", "contract": CONTRACT.hash, "release": 1, "variant": "small"}
    usage = UsageReport(**about, profile=phone().to_segment(), samples=(90,) * 16)
    app_key = server.client.device_config("digits", trusted_keys=server.signing_key).app_key
    return msgspec.json.encode(Reports(app_key, (usage,)))


def call(url, body=None):
    """On a connection of its own, so that any worker may get it."""
    with urllib3.PoolManager(retries=False, timeout=60) as http:
        return http.request("POST" if body else "GET", url, body=body)


def eventually(check):
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        with suppress(urllib3.exceptions.HTTPError):
            if check():
                return
        time.sleep(0.05)
    raise AssertionError("it never happened")


def metric(url, name, **labels):
    families = text_string_to_metric_families(call(f"{url}/metrics").data.decode())
    samples = (each for family in families for each in family.samples if each.name == f"shrinkship_{name}")
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


def start_request(url, line, length=0, sent=b"", token=""):
    connection = socket.create_connection((LOOPBACK, urllib3.util.parse_url(url).port), timeout=60)
    head = f"{line} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall(head.encode() + sent)
    return connection


def open_reports(server):
    with closing(sqlite3.connect(server.home / "registry.db")) as database:
        return sum(json.loads(totals)["reports"] for (totals,) in database.execute("SELECT totals FROM open_sums"))


@contextmanager
def replica(server, log, *options, port=0, open_files="-Sn 1024"):
    _, port = free_address(LOOPBACK, port)
    command = ["sh", "-c", f'ulimit {open_files} && exec "$@"', "sh", sys.executable, "-m", "shrinkship.cli", "serve"]
    command += [f"--home={server.home}", f"--port={port}", *options]
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            eventually(lambda: call(f"{url_of(LOOPBACK, port)}/ready").status == 200)
            yield url_of(LOOPBACK, port), process
        finally:
            process.terminate()


def ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    return True


@pytest.mark.parametrize(("open_files", "displaces"), [("-Sn 1024", False), ("-n 1024", True)])
def test_phones_and_people_are_served_among_stalled_connections(server, report, tmp_path, open_files, displaces):
    before, log = open_reports(server), tmp_path / "log"
    config = msgspec.json.decode(server.device_json(tmp_path / "device.json", "digits").read_bytes())
    with replica(server, log, open_files=open_files) as (url, process):
        (tmp_path / "device.json").write_bytes(msgspec.json.encode(config | {"server": url}))
        kinds = requests_that_stall(server)
        with Stalls(url, [*kinds.values()], 1100):
            eventually(lambda: metric(url, "request_seconds_count", kind="file"))
            model = Bridge.from_config(tmp_path / "device.json", tmp_path / "phone").model("digits")
            assert model.update().status == "activated"
            assert call(f"{url}/v1/reports", report).status == 204
            assert b"digits" in log_in(url, server.token)
            assert call(f"{url}/ready").status == 200
            assert bool(metric(url, "dropped_connections_total", cause="displaced") > 100) == displaces
            process.terminate()
        assert process.wait() == 0
    assert open_reports(server) == before + 2  # with the phone's trial
    assert {json.loads(line)["level"] for line in log.read_text().splitlines()} == {"INFO"}


def test_check_ins_go_on_while_the_database_hangs_and_only_acknowledged_reports_count(server, report, tmp_path):
    before, count = open_reports(server), 60
    with replica(server, tmp_path / "log", open_files="-n 512") as (url, _):
        with ThreadPoolExecutor(count) as pool, closing(sqlite3.connect(server.home / "registry.db")) as database:
            database.execute("BEGIN IMMEDIATE")
            answers = [pool.submit(call, f"{url}/v1/reports", report) for _ in range(count)]
            eventually(lambda: any(each.done() for each in answers))
            refused = next(each.result() for each in answers if each.done())
            assert (refused.status, refused.headers["Retry-After"]) == (503, "5")
            assert "too many report requests" in refused.json()["error"]
            assert call(server.offer_url("digits", phone(chip="neverseen")).replace(server.url, url)).status == 200
        statuses = Counter(each.result().status for each in answers)
    assert statuses.keys() == {204, 503}
    assert open_reports(server) == before + statuses[204]


def test_any_worker_gives_the_counts_of_all_and_none_outlives_a_killed_server(server, tmp_path):
    with replica(server, tmp_path / "log", "--workers=2") as (url, process):
        offer = server.offer_url("digits").replace(server.url, url)
        asked = []
        eventually(lambda: asked.append(call(offer).status) or metric(url, "offers_made_total") == 2)  # one in each
        counts = {metric(url, "request_seconds_count", kind="check_in", status="200") for _ in range(12)}
        assert counts == {len(asked)}
        workers = psutil.Process(process.pid).children(recursive=True)
        with start_request(url, "POST /v1/reports", 1000):
            process.kill()
            eventually(lambda: all(map(ended, workers)))
            port = urllib3.util.parse_url(url).port
            with replica(server, tmp_path / "log", "--workers=2", port=port) as (_, again):
                workers = psutil.Process(again.pid).children()
                max(workers, key=psutil.Process.num_threads).kill()
                assert again.wait() == 1
                eventually(lambda: all(map(ended, workers)))


def test_the_server_ends_with_a_program_that_ran_it_and_was_killed(tmp_path):
    code = "import sys, shrinkship_server.processes.child as p\nwith p.running(sys.argv[1]) as url: input(url + '\\n')"
    with psutil.Popen([sys.executable, "-c", code, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        port = int(program.stdout.readline().rpartition(b":")[2])
        [child] = program.children(recursive=True)
        program.kill()
    eventually(lambda: ended(child))
    assert free_address(LOOPBACK, port) == (LOOPBACK, port)


@pytest.mark.parametrize("command", ["serve", "demo"])
def test_windows_is_told_to_use_wsl_before_anything_is_written(command, tmp_path):
    code = "import sys; sys.modules['resource'] = None; from shrinkship.cli import main; sys.platform = 'win32'; main()"
    result = subprocess.run([sys.executable, "-c", code, command], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "WSL" in result.stderr, list(tmp_path.iterdir())) == (1, True, [])


def test_a_stopping_server_turns_unready_goes_on_serving_and_finishes_its_reports(server, report, tmp_path):
    before, log = open_reports(server), tmp_path / "log"
    with replica(server, log, "--drain-seconds=600") as (url, process):
        with start_request(url, "POST /v1/reports", len(report), report[:10]) as slow:
            process.terminate()
            eventually(lambda: call(f"{url}/ready").status == 503)
            assert call(server.offer_url("digits").replace(server.url, url)).status == 200
            process.terminate()  # ends the draining
            with pytest.raises(urllib3.exceptions.HTTPError):
                any(call(f"{url}/health").status != 200 for _ in range(10**5))
            slow.sendall(report[10:])
            assert slow.recv(12) == b"HTTP/1.1 204"
        assert process.wait() == 0
    assert open_reports(server) == before + 1
    assert [json.loads(line)["message"].split()[0] for line in log.read_text().splitlines()] == ["Serving", "stopped"]


def test_workers_drain_even_if_each_process_is_signalled_as_by_systemd(server, tmp_path):
    with replica(server, tmp_path / "log", "--workers=2", "--drain-seconds=600") as (url, process):
        offer = server.offer_url("digits").replace(server.url, url)
        eventually(lambda: call(offer) and metric(url, "offers_made_total") == 2)  # one in each
        process.terminate()
        eventually(lambda: call(f"{url}/ready").status == 503)
        for worker in psutil.Process(process.pid).children():
            worker.terminate()
        assert {call(offer).status for _ in range(100)} == {200}
        process.terminate()  # ends the draining
        assert process.wait() == 0


def test_the_log_is_json_with_the_routes_of_people_and_nothing_of_devices(server):
    server.offer("digits")
    server.client.releases("digits")
    text = (server.home / "server.log").read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    assert all({"time", "level", "logger", "pid", "message"} <= each.keys() for each in lines)
    assert "/v1/admin/models/<model>/releases" in {each.get("route") for each in lines}
    assert [each for each in ("/v1/offers", "chip=", server.token) if each in text] == []


def test_a_bug_in_a_check_in_is_logged_sparingly_and_without_the_profile(server, tmp_path, monkeypatch):
    handler = logging.FileHandler(tmp_path / "log")
    handler.setFormatter(logs.JsonLines())
    handler.addFilter(logs.RepeatFilter())
    monkeypatch.setattr(logging.getLogger(create_app.__module__), "handlers", [handler])
    monkeypatch.setattr(offer_cache, "make_offer", lambda live, profile: {}[profile])
    monkeypatch.setattr(logs, "monotonic", lambda: 7)
    with closing(Registry.open(server.location)) as registry, closing(handler):
        http = create_app(registry, Catalogue(registry)).test_client()
        assert {http.get(server.offer_url("digits").removeprefix(server.url)).status_code for _ in range(20)} == {500}
    lines = (tmp_path / "log").read_text().splitlines()
    assert len(lines) == logs.REPEATS
    assert "KeyError" in json.loads(lines[0])["traceback"]
    assert phone().chip not in lines[0]


def test_a_body_or_a_head_over_its_limit_is_refused_unread(server):
    with start_request(server.url, "POST /v1/reports", 10**9) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    with start_request(server.url, f"GET /health HTTP/1.1\r\nCookie: {'x' * 140_000}") as connection:
        assert connection.recv(12) == b"HTTP/1.1 431"


def test_a_deep_body_is_refused_even_in_a_field_that_is_ignored(server, report):
    answer = call(f"{server.url}/v1/reports", report[:-1] + b',"later":' + b"[" * 40 + b"]" * 40 + b"}")
    assert (answer.status, answer.json()["error"]) == (400, "the request nests more than 32 levels deep")


@given(st.lists(st.text('[]{}"\\a', max_size=8), min_size=MAX_DEPTH - 3, max_size=MAX_DEPTH + 3))
def test_brackets_in_strings_do_not_nest(texts):
    value = None
    for depth, text in enumerate(texts):
        value = [text, value] if depth % 2 else {text: value}
    with pytest.raises(InputError) if len(texts) > MAX_DEPTH else ExitStack():
        check_nesting(json.dumps(value).encode())


def test_a_server_on_a_folder_starts_without_importing_boto3():
    code = "import sys, shrinkship_server.processes.start\n"
    code += "print({'boto3', 'securesystemslib', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
