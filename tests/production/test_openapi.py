"""Schemathesis against a real server. FUZZ_EXAMPLES and FUZZ_SEED make a longer or another run."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import urllib3

from shrinkship import Client
from shrinkship_registry.registry import Registry
from tests.families import CONTRACT, make_family
from tests.field import add_trials, add_usage, cell, timings
from tests.servers import phone, serving

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "allow_header_conformance",
    "ignored_auth",
]
# These take a signature, a hash or a name that a generator does not hit on.
ALWAYS_REFUSED = {"upload", "sign_again", "revoke_token", "confirm_token"}


def populate(server, folder):
    """Three releases, a rollout on its way and a closed day. The result has the names that mean something there."""
    server.ship("digits", make_family(folder, 1))
    server.client.rollout("digits", server.publish("digits", make_family(folder, 2)), percent=10)
    server.publish("digits", make_family(folder, 3))
    registry = Registry.open(server.location)
    for release in (1, 2):
        where = cell(model="digits", release=release, chip="sm8550")
        add_usage(registry, timings(np.random.default_rng(release), 40, 10), where, outcomes={"accepted": 3})
        add_trials(registry, 40, where)
    registry.close()
    first = server.client.release("digits", 1)
    return {
        "model": ["digits"],
        "contract": [CONTRACT.hash],
        "app_key": [server.client.device_config("digits", trusted_keys=server.signing_key).app_key],
        "profile": [phone().to_segment(), phone(ram_mb=8192).to_segment()],
        "variant": ["small", "large"],
        "tier": ["entry", "flagship"],
        "chip": ["sm8550"],
        "public": [first.manifest.sha256],
        "private": [first.family.teacher.weights.sha256],
    } | dict.fromkeys(["number", "release", "base", "candidate"], (1, 2, 3))


def test_generated_requests_get_no_server_error_and_answers_that_match_the_document(tmp_path):
    statuses = tmp_path / "statuses.jsonl"
    with serving(tmp_path) as server:
        real = populate(server, tmp_path / "families")
        document = f"{server.url}/v1/openapi.json"
        hooks = {
            "SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("fuzz_hooks.py")),
            "FUZZ_REAL": json.dumps(real),
            "FUZZ_STATUSES": str(statuses),
            "FUZZ_URL": server.url,
            "FUZZ_TOKEN": server.client.create_token("kept-by-the-hooks", "analyst"),
            "FUZZ_KEY": str(server.signing_key),
        }
        token = server.client.create_token("kept-by-the-fuzzer", "admin")
        server.client.create_token("spare", "analyst")
        options = [
            f"--header=Authorization: Bearer {token}",
            f"--checks={','.join(CHECKS)}",
            f"--max-examples={os.environ.get('FUZZ_EXAMPLES', 15)}",
            f"--seed={os.environ.get('FUZZ_SEED', 1)}",
            "--phases=coverage,fuzzing",
            "--generation-database=none",
            "--suppress-health-check=all",
            "--request-timeout=120",
            "--no-shrink",
        ]
        run = subprocess.run(
            [sys.executable, "-m", "schemathesis.cli", "run", document, *options],
            env=os.environ | hooks,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert not any(each.revoked for each in Client(server.url, token).tokens() if each.name.startswith("kept-"))
        paths = urllib3.request("GET", document).json()["paths"]
    (tmp_path / "schemathesis.log").write_text(run.stdout)
    assert run.returncode == 0, run.stdout + run.stderr
    seen = defaultdict(set)
    for name, status in map(json.loads, statuses.read_text().splitlines()):
        seen[name].add(status)
    operations = {operation["operationId"] for path in paths.values() for operation in path.values()}
    assert seen.keys() == operations
    assert {name for name in operations if min(seen[name]) >= 400} <= ALWAYS_REFUSED
    assert "Traceback" not in (server.home / "server.log").read_text()
