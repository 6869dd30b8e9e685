import gzip
import shutil

import msgspec
import pytest
import urllib3

from shrinkship_bridge.patch import apply_patch
from shrinkship_bridge.protocol.basics import EMPTY, File
from shrinkship_bridge.protocol.report import Reports, TrialReport, UsageReport, bucket_of
from shrinkship_registry.errors import ServerError
from shrinkship_server.processes.child import running
from tests.families import CONTRACT, make_family
from tests.servers import phone, serving


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("family"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, family):
    with serving(tmp_path_factory.mktemp("server")) as server:
        server.ship("digits", family)
        yield server


def report(kind, model, **fields):
    usual = {"contract": CONTRACT.hash, "release": 1, "variant": "small", "profile": phone().to_segment()}
    return kind(model=model, **usual | fields)


def send(server, *reports, app_key=None):
    app_key = app_key or server.client.device_config("digits", trusted_keys=server.signing_key).app_key
    return urllib3.request("POST", f"{server.url}/v1/reports", body=msgspec.json.encode(Reports(app_key, reports)))


def test_publishing_offers_nothing_until_a_rollout(server, family):
    release = server.publish("staged", family)
    assert "no release" in server.offer("staged").note
    server.client.rollout("staged", release, tier="entry", percent=0.001)
    offer = server.offer("staged")
    assert (offer.stable, offer.candidate.release, offer.cohorts) == (None, 1, 1)
    assert server.offer("staged", phone(ram_mb=8192)).note == "no release is rolled out to tier flagship"
    server.client.rollback("staged")
    assert (server.offer("staged").candidate, server.offer("staged").withdrawn) == (None, (1,))


def test_an_offer_leads_to_its_choices_and_assets_and_to_nothing_else(server, family, tmp_path):
    offered = server.offer("digits", phone(ram_mb=8192, max_memory_mb=0.5)).stable
    assert (offered.patches, len(offered.rejected)) == ((), 2)
    rebuilt = set()
    for patch in server.offer("digits").stable.patches:
        assert patch.base == EMPTY.sha256
        (tmp_path / "patch").write_bytes(server.fetch(patch.file.sha256).data)
        rebuilt.add(apply_patch(None, tmp_path / "patch", tmp_path / patch.target.sha256))
    assert rebuilt == set(family.record.public_files)


def test_an_offer_is_cacheable_and_zipped_only_on_request(server):
    plain, zipped, refused = (
        urllib3.request("GET", server.offer_url("digits"), headers={"Accept-Encoding": each}, decode_content=False)
        for each in ("identity", "br, gzip", "gzip;q=0")
    )
    assert gzip.decompress(zipped.data) == plain.data == refused.data
    assert (plain.headers["Cache-Control"], plain.headers["Vary"]) == ("public, max-age=60", "Accept-Encoding")


def test_a_bad_profile_is_named(server):
    response = urllib3.request("GET", f"{server.url}/v1/offers/digits/{CONTRACT.hash}/chip=a")
    assert response.status == 400
    assert "the profile lacks" in response.json()["error"]


def test_a_download_resumes_and_revalidates(server):
    file = server.offer("digits").stable.patches[0].file
    whole = server.fetch(file.sha256)
    assert File.of_bytes(whole.data) == file
    assert "immutable" in whole.headers["Cache-Control"]
    rest = server.fetch(file.sha256, Range="bytes=100-", If_Range=whole.headers["ETag"])
    assert (rest.status, rest.data) == (206, whole.data[100:])
    assert server.fetch(file.sha256, If_None_Match=whole.headers["ETag"]).status == 304
    past_the_end = server.fetch(file.sha256, Range=f"bytes={file.size}-")
    assert (past_the_end.status, past_the_end.headers["Content-Range"]) == (416, f"bytes */{file.size}")


def test_device_routes_refuse_a_teachers_hash(server, family):
    teacher = family.record.teacher.weights.sha256
    assert server.private.size(teacher)
    assert server.fetch(teacher).status == 404
    assert server.fetch(f"..%2Fprivate%2F{teacher}").status == 404
    assert urllib3.request("GET", f"{server.url}/v1/admin/blobs/{teacher}").status == 401


def test_reports_become_latency_once_their_day_is_closed(server, family):
    server.ship("timed", family)
    usage = report(UsageReport, "timed", samples=(bucket_of(10),) * 14 + (bucket_of(40),) * 2)
    strays = [msgspec.structs.replace(usage, **each) for each in ({"variant": "x"}, {"release": 2**40}, {"model": "x"})]
    for _ in range(2):
        assert send(server, *strays, *[usage] * 10).status == 204
    assert server.client.latency("timed").empty
    server.close_day()
    [row] = server.client.latency("timed", by=["tier", "variant", "release", "chip", "day"]).itertuples()
    assert (row.tier, row.variant, row.release, row.chip, row.reports) == ("entry", "small", 1, "sm8550", 20)
    assert (row.p50_ms, row.p95_ms) == pytest.approx((10, 40), rel=0.09)


def test_failed_trials_take_a_variant_away_from_their_class(server, family):
    server.ship("slow", family)
    device = phone(max_p95_ms=5)
    timed = report(TrialReport, "slow", verdict="slow", p95=bucket_of(9))
    for count, first in ((9, "small"), (1, "large")):
        send(server, *[timed] * count)
        send(server, *[report(TrialReport, "slow", verdict="slow")] * count)
        server.client.rollout("slow", 1)  # any admin change makes the worker read the trials now
        assert server.offer("slow", device).stable.choices[0].variant == first


def test_bad_reports_are_refused(server):
    usage = report(UsageReport, "digits", samples=(1,) * 16)
    assert send(server, usage, app_key="wröng").status == 401
    assert send(server, msgspec.structs.replace(usage, samples=(999,) * 16)).status == 400
    assert urllib3.request("POST", f"{server.url}/v1/reports", body=b"[" * 50_000).status == 400
    assert urllib3.request("POST", f"{server.url}/v1/reports", body=b" " * 70_000).status == 413


def test_the_token_is_private_and_the_log_has_no_traceback(server):
    assert (server.home / "admin.token").stat().st_mode & 0o777 == 0o600
    log = (server.home / "server.log").read_text()
    assert server.token not in log
    assert "Traceback" not in log


def test_a_second_server_cannot_share_the_port(server, tmp_path):
    with pytest.raises(ServerError, match="already in use"), running(tmp_path, int(server.url.rpartition(":")[2])):
        pass


def test_a_copied_home_serves_the_same_on_another_port(tmp_path):
    with serving(tmp_path / "first", embedded=True) as server:
        server.ship("digits", make_family(tmp_path / "family"))
        first = server.offer("digits")
        shutil.copytree(server.home, tmp_path / "home")
    with serving(tmp_path, embedded=True) as copy:
        offer = copy.offer("digits")
        assert (offer, copy.token) == (first, server.token)
        assert File.of_bytes(copy.fetch(offer.stable.manifest.sha256).data) == offer.stable.manifest
    with pytest.raises(ServerError, match="cannot reach"):
        copy.client.teachers()
