import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import urllib3
from openapi_spec_validator import validate

from shrinkship import Client
from shrinkship_bridge.errors import InputError
from shrinkship_registry.errors import AccessError, ConflictError, NotFoundError, RoleError
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage import tables
from tests.families import make_family
from tests.servers import serving

# What each role may change, or read beyond what every token may. A new route of that kind belongs here.
PUBLISHING = re.compile("/blobs/|/drafts$|/releases$|/signatures$|/bundled$")
TOKENS = re.compile("/tokens$|/revocations$|/confirmations$")
READS_BY_POST = re.compile("explan|explain|coverage|preview")


@pytest.fixture(scope="module")
def document(server):
    return urllib3.request("GET", f"{server.url}/v1/openapi.json").json()


def allowed(role, method, path):
    if TOKENS.search(path):
        return role == "admin"
    if path.endswith("/guard"):
        return role in ("operator", "admin")
    if "/blobs/" in path or (method != "get" and PUBLISHING.search(path)):
        return role in ("publisher", "admin")
    return method == "get" or READS_BY_POST.search(path) or role in ("operator", "admin")


def test_the_openapi_document_is_valid_and_has_device_and_admin_routes(document):
    validate(document)
    assert document["paths"]["/v1/reports"]["post"]["security"] == []
    assert document["paths"]["/v1/admin/tokens"]["post"]["security"] == [{"token": ["admin"]}]
    names = [operation["operationId"] for path in document["paths"].values() for operation in path.values()]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize("role", [None, "analyst", "publisher", "operator", "admin"])
def test_no_route_is_open_to_the_wrong_role(server, document, role):
    headers = {"Authorization": f"Bearer {server.client.create_token(f'a-{role}', role)}"} if role else {}
    routes = [(method, path) for path, methods in document["paths"].items() for method in methods if "/admin/" in path]
    assert len(routes) > 15
    for method, path in routes:
        status = urllib3.request(method, server.url + re.sub("{.*?}", "1", path), headers=headers).status
        if role and allowed(role, method, path):
            assert status in (200, 400, 404), (method, path)
        else:
            assert status == (403 if role else 401), (method, path)


def test_the_audit_log_names_who_published(server, tmp_path):
    pipeline = Client(server.url, server.client.create_token("pipeline", "publisher"))
    release = pipeline.publish("audited", make_family(tmp_path), signing_key=server.signing_key, quiet=True)
    with pytest.raises(RoleError, match="needs the role operator"):
        pipeline.rollout("audited", release)
    [entry] = server.client.audit("audited")
    assert (entry.actor, entry.action, entry.at.utcoffset().seconds) == ("pipeline", "publish", 0)
    assert server.client.audit(actor="pipeline") == [entry]


def test_the_audit_log_is_read_page_by_page(server, monkeypatch):
    for index in range(5):
        server.client.create_token(f"paged-{index}", "analyst", reason=f"number {index}")
    monkeypatch.setattr("shrinkship.client.access._PAGE", 2)
    assert [entry.reason for entry in server.client.audit(limit=5)] == [f"number {index}" for index in range(4, -1, -1)]


def test_a_token_is_stored_hashed_and_stops_working_when_revoked(server):
    token = server.client.create_token("leaver", "operator")
    assert Client(server.url, token).whoami().name == "leaver"
    stored = b"".join(path.read_bytes() for path in server.home.glob("registry.db*"))
    with closing(Registry.open(server.location)) as registry, registry.database.connect() as connection:
        stored += str([connection.execute(each.select()).all() for each in tables.metadata.sorted_tables]).encode()
    assert b"leaver" in stored
    assert token.encode() not in stored
    assert server.token.encode() not in stored
    assert server.client.revoke_token("leaver").revoked
    with pytest.raises(AccessError, match="revoked"):
        Client(server.url, token).whoami()
    with pytest.raises(NotFoundError):
        server.client.revoke_token("leaver")
    assert Client(server.url, server.client.create_token("leaver", "analyst")).whoami().role == "analyst"


def test_nobody_can_take_a_name_that_the_audit_log_gives_to_another(server):
    server.client.create_token("taken", "analyst")
    with pytest.raises(ConflictError, match="already a token"):
        server.client.create_token("taken", "operator")
    with pytest.raises(InputError, match="server's own"):
        server.client.create_token("Guard", "operator")


def test_admins_cannot_lock_themselves_out_and_a_lost_token_can_be_replaced(tmp_path):
    with serving(tmp_path) as server:
        with pytest.raises(InputError, match="last admin token"):
            server.client.revoke_token("admin")
        clients = {"admin": server.client, "other": Client(server.url, server.client.create_token("other", "admin"))}

        def revoke_own(name):
            with suppress(InputError):
                return clients[name].revoke_token(name)

        with ThreadPoolExecutor() as pool:
            assert len([each for each in pool.map(revoke_own, clients) if each]) == 1
    (server.home / "admin.token").unlink()
    with serving(tmp_path) as again:
        assert again.client.whoami().role == "admin"
        with pytest.raises(AccessError):
            Client(again.url, server.token).whoami()
