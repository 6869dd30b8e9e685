"""The cases in mobile_bridge/conformance, which every bridge must pass. Its README explains them."""

import json
from pathlib import Path
from typing import get_type_hints

import msgspec
import numpy as np
import pytest

from shrinkship_bridge import FormatError, TrustError
from shrinkship_bridge.protocol import report, signatures
from shrinkship_bridge.protocol.basics import decode
from shrinkship_bridge.protocol.manifest import Sample
from shrinkship_bridge.protocol.offer import Offer
from shrinkship_bridge.protocol.profile import Profile
from shrinkship_bridge.protocol.runtimes import RUNTIMES
from shrinkship_bridge.rules import backoff, journal, patch_chain, releases, state, transitions, variants
from shrinkship_bridge.runtimes import sample

FOLDER = Path(__file__).parents[2] / "mobile_bridge" / "conformance"
EVENTS = {
    "open": transitions.after_open,
    "running": transitions.with_running,
    "ranking": transitions.after_ranking,
    "download": transitions.after_download,
    "exit": transitions.after_exit,
    "consent": transitions.after_consent,
    "offer": transitions.after_offer,
    "manifest": transitions.after_manifest,
    "key_removal": transitions.after_key_removal,
    "trial": transitions.before_trial,
    "failure": transitions.after_failure,
    "activation": transitions.after_activation,
    "use": transitions.after_use,
    "day": transitions.after_day,
    "check_in": transitions.after_check_in,
    "no_room": transitions.without_previous,
}


def call(function, given):
    types = get_type_hints(function)
    return function(**{name: msgspec.convert(value, types[name]) for name, value in given.items()})


def manifests(given):
    manifest = signatures.verify(json.dumps(given["envelope"]).encode(), given["trusted_keys"])
    releases.check_manifest(manifest, given["model"], given["contract"], given["release"], given["min_release"])
    return {"variants": [each.name for each in manifest.variants]}


def offers(given):
    offer = decode(json.dumps(given["offer"]).encode(), Offer, "the offer")
    return [each.release for each in call(releases.wanted_releases, given | {"offer": msgspec.to_builtins(offer)})]


def choices(given):
    listed = call(variants.shortlist, given)
    tries = [variant.name for _, variant in listed.tries]
    consent = next((variant.space for _, variant in listed.awaiting_consent), None)
    return {"tries": tries, "rejected": sorted(listed.rejected), "consent": consent}


def routes(given):
    chain = call(patch_chain.cheapest_chain, given)
    return chain and [patch.file.sha256 for patch in chain]


def sample_outputs(given):
    first, *probed = ([np.array(each, "f") for each in call] for call in [given["outputs"], *given.get("probed", ())])
    return sample.matches(msgspec.convert(given["sample"], Sample), first, probed)


def journals(given, event):
    kept, sent = (call(journal.with_usage, given), []) if event == "usage" else call(journal.close_days, given)
    waiting = [[each.subject.variant, each.day, each.times_ms.count] for each in kept.usage]
    return {"waiting": waiting, "reported_day": kept.reported_day, "sent": [each.subject.variant for each in sent]}


ANSWERS = {
    "buckets": lambda given: call(report.bucket_of, given),
    "choices": choices,
    "cohorts": lambda given: call(releases.cohort, given),
    "conditions": lambda given: call(variants.conditions, given),
    "documents": lambda given: decode(given["text"].encode(), Offer, "the offer").check_after_s,
    "keeps": lambda given: [each.release for each in call(state.sets_to_keep, given)],
    "crash_retries": lambda given: [each.release for each in call(state.crash_retries, given)],
    "run_orders": lambda given: [each.release for each in call(state.run_order, given)],
    "manifests": manifests,
    "reported_trials": lambda given: call(variants.should_report, given),
    "offers": offers,
    "profiles": lambda given: msgspec.convert(given["profile"], Profile).to_segment(),
    "probe_inputs": lambda given: [each.ravel().tolist() for each in call(sample.probe_inputs, given)],
    "repeats": lambda given: call(state.had_verdict, given),
    "routes": routes,
    "runtimes": lambda _: {name: list(spec.abis) for name, spec in RUNTIMES.items()},
    "sample_inputs": lambda given: [each.ravel().tolist() for each in call(sample.sample_inputs, given)],
    "sample_outputs": sample_outputs,
    "segments": lambda given: Profile.from_segment(given["segment"]),
    "unfinished": lambda given: call(state.unfinished_verdict, given),
    "usage_reports": lambda given: json.loads(msgspec.json.encode(call(journal.usage_report, given))),
    "verdicts": lambda given: call(variants.judge_trial, given)[0],
    "waits": lambda given: call(backoff.next_check_s, given),
}


def cases():
    for path in sorted(FOLDER.glob("*.json")):
        file = json.loads(path.read_bytes())
        for case in file["cases"]:
            yield pytest.param(
                path.stem, file.get("common", {}) | case["given"], case, id=f"{path.stem}: {case['name']}"
            )


@pytest.mark.parametrize(("kind", "given", "case"), list(cases()))
def test_case(kind, given, case):
    expected = case["expect"]
    if isinstance(expected, dict) and "error" in expected:
        with pytest.raises({"trust": TrustError, "format": FormatError}[expected["error"]]):
            ANSWERS[kind](given)
    elif kind == "states":
        assert call(EVENTS[case["event"]], given) == msgspec.convert(given["state"] | expected, state.State)
    elif kind == "journals":
        assert journals(given, case["event"]) == expected
    else:
        assert ANSWERS[kind](given) == (msgspec.convert(expected, Profile) if kind == "segments" else expected)


def test_every_kind_has_its_file():
    assert {path.stem for path in FOLDER.glob("*.json")} == {*ANSWERS, "journals", "states"}
