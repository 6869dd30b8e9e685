"""`explain` and `coverage` against a real server, from Python and the command line."""

import csv
import json
from pathlib import Path

import msgspec
import numpy as np
import pytest
import urllib3
from click.testing import CliRunner
from msgspec.structs import replace

from shrinkship.cli import main
from shrinkship.client import Client
from shrinkship.coverage.play_export import os_of
from shrinkship.family import Family
from shrinkship_bridge.errors import InputError
from shrinkship_registry.errors import NotFoundError
from shrinkship_registry.systems import BRIDGE_MIN_SDK, OLDEST_ANDROID
from shrinkship_registry.tiers import Tier
from tests.families import CONTRACT, LAB_SPEED, Spec, make_family
from tests.servers import phone

SPECS = (Spec("tiny", 8, 0.8), Spec("small", 32, 0.91, p95_ms=4), Spec("large", 128, 0.96, 30_000_000, 10))
TIERS = (Tier("entry", min_ram_mb=2000, min_metric=0.90), Tier("flagship", min_ram_mb=6000, min_metric=0.95))
EXPORT = """Brand,Device,Model Name,RAM (TotalMem),Form Factor,System on Chip,ABIs,Android SDK Versions
acme,big,=1+1,5600MB,Phone,Acme AX9,arm64-v8a,35
acme,wide,Wide,3618-7825MB,Phone,Acme AX5,arm64-v8a;armeabi-v7a,33;34
acme,narrow,Narrow,2900MB,Phone,Acme AX2,armeabi;armeabi-v7a,29
acme,old,Old,900MB,Tablet,Acme AX1,armeabi-v7a,24
acme,edge,Edge,1400-1900MB,Phone,Acme AX2,arm64-v8a,27;30
acme,blank,Blank,0MB,TV,Acme AX2,arm64-v8a,30
"""


@pytest.fixture(scope="module", autouse=True)
def _shipped(server, tmp_path_factory):
    server.ship("m", make_family(tmp_path_factory.mktemp("family"), specs=SPECS, tiers=TIERS))


@pytest.fixture
def export(tmp_path):
    (tmp_path / "export.csv").write_text(EXPORT)
    return tmp_path / "export.csv"


def run(server, *arguments, **options):
    environment = {"SHRINKSHIP_URL": server.url, "SHRINKSHIP_TOKEN": server.token}
    return CliRunner().invoke(main, list(map(str, arguments)), env=environment, **options)


@pytest.mark.parametrize(
    "changes", [{}, {"ram_mb": 7800}, {"ram_mb": 7800, "max_memory_mb": 9}, {"max_p95_ms": 5}, {"runtimes": ()}]
)
def test_an_explanation_agrees_with_the_offer_that_the_device_gets(server, changes):
    offer, found = server.offer("m", phone(**changes)), server.client.explain("m", phone(**changes))
    assert (found.tier, found.note) == (offer.tier, offer.note)
    assert [each.variant for each in found.stable.variants if each.rank] == [c.variant for c in offer.stable.choices]
    assert {each.variant: each.why for each in found.stable.variants if not each.rank} == offer.stable.rejected


def test_a_segment_json_and_fields_describe_the_same_device(server):
    device, explain = phone(ram_mb=5600), server.client.explain
    by_fields = explain("m", chip="SM8550", ram_mb=np.int64(5600), runtimes="onnxruntime-1.32")
    assert explain("m", device.to_segment()) == explain("m", msgspec.json.encode(device).decode()) == by_fields
    assert (by_fields.tier, by_fields.stable.variant, by_fields.profile.speed) == ("flagship", "large", LAB_SPEED)


def test_the_command_says_why_each_variant_lost(server):
    text = run(server, "explain", "m", "--ram", "4 GB", "--os", "Android 13").output
    assert "os=android-13" in text
    assert "entry needs 2000 MB; flagship needs 6000 MB" in text
    assert "(stable, 100% of the tier): gets small" in text
    assert "is a larger download than small" in text
    assert "under the floor of tier entry" in text
    assert "below the lowest tier" in run(server, "explain", "m", "--ram", "1GB").output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_options_override_a_profile_that_is_piped_in(server, encoding):
    piped = '{"ram_mb": 8000, "chip": "a"}\r\n'.encode(encoding)
    found = json.loads(run(server, "explain", "m", "--file", "-", "--chip", "b", "--json", input=piped).output)
    assert (found["tier"], found["profile"]["chip"]) == ("flagship", "b")


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["m", "--ram", "6"], 2, "with its unit"),
        (["m", "--os", "34"], 2, "such as android-14"),
        (["m", "--speed", "99"], 1, "speed"),
        (["m", "--max-p95-ms", "nan"], 1, "max_p95_ms"),
        (["m", "--runtime", "onnxruntime-new"], 1, "version"),
        (["m", '{"ram": 8000}'], 1, "unknown field `ram`"),
        (["m", '{"a":' + "[" * 5000], 1, "not valid"),
        (["m", "chip=a"], 1, "lacks"),
        (["m", "--contract", "abcdef"], 4, CONTRACT.hash[:12]),
        (["nothing"], 4, "nothing"),
    ],
)
def test_a_wrong_question_is_refused_with_the_cause(server, arguments, code, message):
    result = run(server, "explain", *arguments)
    assert (result.exit_code, message in result.output) == (code, True), result.output


def test_a_candidate_is_shown_beside_the_stable_release_with_its_share(server, tmp_path, export):
    server.publish("staged", make_family(tmp_path))
    assert "no release of this model is rolled out" in server.client.explain("staged").note
    assert server.client.coverage_report("staged", export).statuses == {"nothing": 5, "unknown": 1}
    server.client.rollout("staged", 1)
    server.client.rollout("staged", server.publish("staged", make_family(tmp_path, 2)), percent=2.5)
    found = server.client.explain("staged")
    assert [(each.release, each.percent) for each in (found.stable, found.candidate)] == [(1, 97.5), (2, 2.5)]
    assert server.client.coverage("staged", export).candidate[0] == "2: large"
    server.client.pause("staged")
    assert "(candidate, paused" in run(server, "explain", "staged").output


def test_a_denial_reaches_the_explanation_and_the_models_with_that_chip(server, tmp_path, export):
    server.ship("denied", make_family(tmp_path))
    server.client.deny("denied", "small", chip="ax5", os="android-13")
    found = server.client.explain("denied", chip="ax5", os="android-13").stable
    assert (found.variant, "is denied" in found.variants[1].why) == ("large", True)
    assert server.client.coverage("denied", export).units[1] == (
        "4096 MB, android-13: large in entry; 4096 MB, android-14: small in entry; 6144 MB/8192 MB: large in flagship"
    )


def test_an_older_contract_is_explained_when_it_is_named(server, tmp_path):
    server.ship("two", make_family(tmp_path))
    server.ship("two", make_family(tmp_path, 2, contract=replace(CONTRACT, outcomes=())), new_contract=True)
    assert server.client.explain("two").stable.release == 2
    assert server.client.explain("two", contract=CONTRACT.hash[:8].upper()).stable.release == 1
    with pytest.raises(NotFoundError):
        server.client.explain("m", contract="0" * 64)


def test_coverage_places_each_model_and_reports_ranges_and_missing_cells(server, export):
    analyst = Client(server.url, server.client.create_token("reader", "analyst"))
    frame = analyst.coverage("m", export).set_index("device")
    assert frame[["status", "tier", "variant"]].T.to_dict("list") == {
        "big": ["served", "flagship", "large"],
        "wide": ["served", "entry | flagship", "small | large"],
        "narrow": ["served", "entry", "small"],
        "old": ["nothing", "(none)", "(none)"],
        "edge": ["partly", "(none) | entry", "(none) | small"],
        "blank": ["unknown", "", ""],
    }
    assert frame.units["wide"] == "4096 MB: small in entry; 6144 MB/8192 MB: large in flagship"
    assert frame.why["old"] == "the device is below the lowest tier"
    assert frame.why["blank"] == "the export gives no RAM"
    assert any("speed class" in note for note in frame.attrs["notes"])


def test_coverage_leaves_out_what_cannot_install_the_app(server, export):
    report = server.client.coverage_report("m", export, form_factors="PHONE", min_sdk=30)
    assert (report.left_out, [each.os for each in report.models][-1]) == (3, "android-11")
    with pytest.raises(InputError, match="has Phone, TV, Tablet"):
        server.client.coverage("m", export, form_factors="phones")


@pytest.mark.parametrize("min_sdk", [1, 21])
def test_android_versions_that_the_bridge_does_not_run_on_get_nothing(server, export, min_sdk):
    cells = (("3000MB", "23"), ("3000MB", "22;24"), ("3000MB", "24"), ("0MB", "21"))
    rows = [f"acme,a,A,{ram},Phone,Acme AX1,arm64-v8a,{levels}" for ram, levels in cells]
    export.write_text("\n".join([EXPORT.splitlines()[0], *rows]))
    models = server.client.coverage_report("m", export, min_sdk=min_sdk).models
    assert [each.status for each in models] == ["nothing", "partly", "served", "nothing"]
    assert models[0].why == models[3].why == "the bridge needs android-7 (SDK 24) or later"


def test_the_least_sdk_is_the_one_that_the_android_bridge_is_checked_against():
    pom = Path(__file__).parents[2] / "mobile_bridge/android/pom.xml"
    assert f"android-api-level-{BRIDGE_MIN_SDK}<" in pom.read_text()
    assert os_of(BRIDGE_MIN_SDK) == f"android-{OLDEST_ANDROID}" != os_of(BRIDGE_MIN_SDK - 1)


def test_32_bit_phones_get_nothing_without_an_onnx_variant(server, tmp_path, export):
    family = make_family(tmp_path)
    variants = [replace(each, signed=replace(each.signed, runtime="executorch")) for each in family.record.variants]
    server.ship("pte", Family(replace(family.record, variants=tuple(variants)), family.paths))
    report = server.client.coverage_report("pte", export)
    assert [each.device for each in report.models if each.status == "nothing"] == ["narrow", "old"]
    assert report.models[2].why == "small, large: needs executorch, which is not built for armeabi-v7a"
    assert "only 32-bit apps (armeabi-v7a): 2. They need a variant for onnxruntime that fits" in report.notes[0]


def test_a_tier_that_asks_for_speed_is_only_possible_until_a_speed_is_given(server, tmp_path, export):
    tiers = (Tier("entry", min_metric=0.9), Tier("quick", min_speed=12, min_metric=0.95))
    server.ship("speedy", make_family(tmp_path, tiers=tiers))
    assert (
        server.client.coverage("speedy", export).units[0] == "speed 0-11: small in entry; speed 12-31: large in quick"
    )
    assert server.client.coverage("speedy", export, speed=11).tier[0] == "entry"


def test_a_latency_budget_is_called_a_best_case_until_a_speed_is_given(server, export):
    assert "best case" in " ".join(server.client.coverage_report("m", export, max_p95_ms=5).notes)
    big = server.client.coverage_report("m", export, max_p95_ms=5, speed=LAB_SPEED).models[0]
    assert (big.variant, big.stepped_down) == ("small", "entry")


def test_the_command_writes_a_summary_and_a_csv_whose_cells_stay_text(server, export, tmp_path):
    result = run(server, "coverage", "m", export, "--csv", tmp_path / "out.csv")
    assert "Get a variant: 3 (50.0%)" in result.output
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert (len(rows), rows[0]["name"]) == (6, "'=1+1")
    assert len(json.loads(run(server, "coverage", "m", export, "--json").output)["models"]) == 6
    assert "overwrite the export" in run(server, "coverage", "m", export, "--csv", export).output
    assert export.read_text() == EXPORT


def test_too_many_profiles_are_refused_before_any_is_worked_out(server, tmp_path):
    tiers = [Tier(f"t{speed}", min_speed=speed, min_metric=0.9) for speed in range(32)]
    server.ship("many", make_family(tmp_path, tiers=tiers))
    body = {"hardware": [{"chip": "a", "ram_mb": 1, "os": "b", "abi": f"c{index}"} for index in range(4000)]}
    headers = {"Authorization": f"Bearer {server.token}"}
    response = urllib3.request("POST", f"{server.url}/v1/admin/models/many/coverage", json=body, headers=headers)
    assert (response.status, "128,000 profiles" in response.json()["error"]) == (400, True)


@pytest.mark.parametrize("os", ["13", " 13.0", "Android 13.0", "android13", "ANDROID_13", "Android v13.0.1"])
def test_every_spelling_of_an_os_meets_its_denial(server, os):
    server.client.deny("m", "small", chip="spelled", os="android-13")
    assert server.client.explain("m", chip="spelled", os=os).stable.variant == "large"
    assert "gets large" in run(server, "explain", "m", "--chip", "spelled", "--os", os).output


def test_the_command_says_which_values_it_took_as_others(server):
    text = run(server, "explain", "m", "--ram", "5000MB", "--os", "13", "--max-p95-ms", "9").output
    for words in ("5000 MB of RAM counts as 6144 MB", "'13' counts as android-13", "9 ms counts as 8 ms"):
        assert words in text
    assert "counts as" not in run(server, "explain", "m", "--os", "Android 13").output
    assert "has no version" in run(server, "explain", "m", "--os", "Tiramisu").output
    with pytest.raises(InputError, match="not an SDK level"):
        server.client.explain("m", os="API 23")


def test_an_android_that_the_bridge_does_not_run_on_is_explained_no_variant(server):
    text = run(server, "explain", "m", "--os", "android-6").output
    assert ("gets nothing: the bridge needs android-7" in text, "small" in text) == (True, False)
    assert server.client.explain("m", os="Android 7.1").stable.variant == "small"


def test_an_explanation_says_who_gets_nothing_and_who_falls_back_on_the_stable_release(server, tmp_path):
    client = server.client
    client.rollout("shares", server.publish("shares", make_family(tmp_path)), percent=5)
    assert "95% of such devices get nothing: tier entry has no stable" in run(server, "explain", "shares").output
    client.pause("shares")
    assert client.explain("shares").nothing_percent == 100
    client.rollout("shares", 1, force=True)
    client.rollout("shares", server.publish("shares", make_family(tmp_path, 2)), percent=10)
    for variant in ("small", "large"):
        client.deny("shares", variant, chip="new", release=2)
        client.deny("shares", variant, chip="old", release=1)
    text = run(server, "explain", "shares", "--chip", "new").output
    assert ("so it gets small of release 1" in text, "nothing" in text) == (True, False)
    assert client.explain("shares", chip="old").nothing_percent == 90
