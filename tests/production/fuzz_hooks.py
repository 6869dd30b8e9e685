"""Schemathesis loads this. It puts real names into most requests, so that they get past 404, and logs each status."""

import json
import os
import re
import zlib
from base64 import b64encode
from contextlib import suppress
from pathlib import Path

import msgspec
import schemathesis

from shrinkship import Client
from shrinkship.keys import private_keys
from shrinkship_bridge.protocol import signatures
from shrinkship_registry.records import FamilyRecord

REAL = json.loads(os.environ["FUZZ_REAL"])
CLIENT = Client(os.environ["FUZZ_URL"], os.environ["FUZZ_TOKEN"])
FAMILY = msgspec.json.encode(CLIENT.release("digits", 1).family)
STATUSES = Path(os.environ["FUZZ_STATUSES"]).open("a", buffering=1)  # noqa: SIM115


def with_real_names(value, real, name=None):
    """A value that has the wrong form stays as it is, as do one in four of the others."""
    if isinstance(value, dict):
        return {key: with_real_names(each, real, key) for key, each in value.items()}
    if isinstance(value, list):
        return [with_real_names(each, real, name) for each in value]
    if name not in real or type(value) is not type(real[name][0]) or not re.fullmatch(r"[A-Za-z0-9]\S*", str(value)):
        return value
    draw = zlib.crc32(f"{name} {value}".encode(errors="replace"))
    return real[name][draw // 4 % len(real[name])] if draw % 4 or name in ("model", "app_key") else value


def grafted(generated):
    """A real family with one generated field. A family that is generated whole fails the first check."""
    real = json.loads(FAMILY)
    places = [(real, name, value) for name, value in generated.items()]
    with suppress(LookupError, TypeError, AttributeError):
        signed = generated["variants"][0]["signed"]
        places += [(real["variants"][0]["signed"], name, value) for name, value in signed.items()]
    into, name, value = places[zlib.crc32(repr(generated).encode()) % len(places)]
    into[name] = value
    return real


def make_publishable(body):
    draft = body.get("draft", body)
    if not (isinstance(draft, dict) and isinstance(draft.get("family"), dict) and draft["family"]):
        return
    draft["family"] = grafted(draft["family"])
    if isinstance(body.get("manifest"), str):
        with suppress(msgspec.ValidationError, UnicodeError):
            family, number = msgspec.convert(draft["family"], FamilyRecord), CLIENT.releases("digits")[-1].number + 1
            signed = signatures.sign(family.manifest("digits", number, 0), private_keys(os.environ["FUZZ_KEY"]))
            body["manifest"] = b64encode(signed).decode()


@schemathesis.hook
def before_call(_context, case, _kwargs):
    real = REAL | {"sha256": REAL["private" if "/admin/" in case.path else "public"]}
    case.path_parameters = with_real_names(case.path_parameters, real)
    case.query = with_real_names(case.query, real)
    if isinstance(case.body, dict):
        case.body = with_real_names(case.body, real)
        if zlib.crc32(repr(case.body).encode()) % 12 == 0:  # a publish that succeeds takes time
            make_publishable(case.body)
        # Schemathesis sends back names that it has seen in answers, and would revoke its own token.
        if case.path.endswith("/revocations") and str(case.body.get("name")).startswith("kept-"):
            case.body["name"] = "spare"


@schemathesis.hook
def after_call(_context, case, response):
    if case.method.lower() == case.operation.method.lower():
        STATUSES.write(json.dumps([case.operation.definition.raw["operationId"], response.status_code]) + "\n")
