"""A key, token or password in the wrong place is never shown, sent or stored."""

import base64
import re
import traceback
from pathlib import Path

import click
import pytest
import urllib3
from click.testing import CliRunner
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from hypothesis import given
from hypothesis import strategies as st

import shrinkship as ss
from shrinkship import keys
from shrinkship.cli import main
from shrinkship_bridge import Bridge
from shrinkship_bridge.redaction import KEY, redacted, secret_in
from shrinkship_registry.admin.access import NewToken
from shrinkship_registry.location import Location
from shrinkship_registry.tokens import new_secret
from tests.client.key_forms import FORMS, body
from tests.docs.test_references import commands_in
from tests.families import make_family


def pem_of(key, layout=PrivateFormat.PKCS8):
    return key.private_bytes(Encoding.PEM, layout, NoEncryption()).decode()


PEM, TOKEN, PHRASE = pem_of(ec.derive_private_key(7**90, ec.SECP256R1())), new_secret(), "Tr0ub4dor-and-3"
KEYS = [form(PEM) for form in FORMS.values()]
DATABASE = f"postgresql://shrinkship:{PHRASE}@localhost/registry"
SECRETS = [*KEYS, TOKEN, f"{TOKEN}\n", TOKEN[-48:], DATABASE, f"host=localhost password={PHRASE}"]
_TAKES = {"token": [TOKEN], "signing_key": KEYS, "trusted_key": KEYS, "database": [DATABASE]}
_TEXTS = (body(PEM).replace("\n", ""), FORMS["base64"](PEM), FORMS["base64 of utf-16"](PEM), TOKEN[-48:], PHRASE)
_PIECES = re.compile("|".join(re.escape(text[at : at + 12]) for text in _TEXTS for at in range(0, len(text) - 11, 6)))


def error_text(error):
    """All that a traceback or an error reporter could show, even of a context that was suppressed."""
    if error is None:
        return ""
    return "".join(
        [*traceback.format_exception(error), repr(error), error_text(error.__cause__), error_text(error.__context__)]
    )


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    usual = {"SHRINKSHIP_URL": server.url, "SHRINKSHIP_TOKEN": server.token}
    return lambda *words, **variables: CliRunner(env=usual | variables).invoke(main, words, catch_exceptions=False)


def test_no_call_shows_or_stores_one(server, tmp_path, monkeypatch):
    family, client, key = make_family(tmp_path / "files"), server.client, server.signing_key
    server.ship("secrets", family)
    config = client.device_config("secrets", trusted_keys=key)
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    calls = [
        lambda it: ss.Client(it, server.token),
        lambda it: ss.Client(server.url, it).whoami(),
        lambda it: client.publish(it, family, signing_key=key),
        lambda it: client.publish("secrets", it, signing_key=key),
        lambda it: client.publish("secrets", family, signing_key=key, min_release=it),
        lambda it: client.rollout("secrets", it),
        lambda it: client.rollout("secrets", 1, tier=it),
        lambda it: client.rollback("secrets", reason=it),
        lambda it: client.bundle("secrets", 1, it, trusted_keys=key),
        lambda it: client.device_config(["secrets", it], trusted_keys=key),
        lambda it: client.device_config("secrets", trusted_keys=key, server=it),
        lambda it: client.download_teacher(client.teachers()[0], it),
        lambda it: client.coverage("secrets", it),
        lambda it: client.explain("secrets", {"chip": it}),
        lambda it: client.create_token(it, "analyst"),
        keys.make_key,
        Location,
        lambda it: Bridge.from_config(it, "cache"),
        lambda it: Bridge(config, it),
        lambda it: Bridge(config, "cache").model("secrets", bundled=it),
    ]
    for secret in (*SECRETS, *(Path(each) for each in (PEM, TOKEN, DATABASE))):
        for call in calls:
            with pytest.raises(ss.ShrinkshipError) as refusal:
                call(secret)
            assert not _PIECES.search(error_text(refusal.value)), calls.index(call)
    assert list(Path().iterdir()) == []


def test_what_is_given_as_a_key_and_is_none_is_not_shown():
    lines = body(PEM).splitlines()
    for secret in (PEM[:120], PEM[40:], PEM.replace(lines[2], ""), lines[1], TOKEN, PHRASE, DATABASE):
        with pytest.raises(ss.ShrinkshipError) as refusal:
            keys.private_keys(secret)
        assert not _PIECES.search(error_text(refusal.value))


def test_no_argument_option_or_variable_of_any_command_shows_one(run):
    for name, command in commands_in(main):
        for secret in (PEM, FORMS["base64"](PEM), TOKEN, DATABASE):
            results = [run(*name.split(), secret), run(*name.split(), *secret.split())]
            for each in command.params:
                if isinstance(each, click.Option) and secret not in _TAKES.get(each.name, ()):
                    results += [run(*name.split(), f"{each.opts[-1]}={secret}")]
                    results += [run(*name.split(), each.opts[0], *secret.split())]
                    results += [run(*name.split(), **{each.envvar: secret})] if each.envvar else []
            for result in results:
                assert (result.exit_code, "does not belong there" in result.stderr) == (2, True), result.stderr
                assert not _PIECES.search(result.output), name
    assert "SHRINKSHIP_PORT holds a token" in run("serve", SHRINKSHIP_PORT=TOKEN).stderr
    assert "an argument holds a token" in run(TOKEN).stderr
    assert list(Path().iterdir()) == []


def test_a_token_of_any_shape_is_not_shown(run, server):
    own = f"{PHRASE}-of-my-own"
    results = [
        run("whoami", SHRINKSHIP_TOKEN=None, SHRINKSHIP_TOKEN_FILE=own),
        run("whoami", SHRINKSHIP_URL=own),
        run("releases", own, SHRINKSHIP_TOKEN=own),
        run("releases", own, "--token", own),
        run("publish", "m", "v1", "--signing-key", own),
        run("publish", "m", "v1", "--signing-key", *body(PEM).split()),
    ]
    for result in results:
        assert result.exit_code in (1, 2)
        assert not _PIECES.search(result.output)
    for call in (lambda: ss.Client(own, server.url), lambda: ss.Client(server.url, own).releases(own)):
        with pytest.raises(ss.ShrinkshipError) as refusal:
            call()
        assert not _PIECES.search(error_text(refusal.value))


def test_a_pipeline_publishes_with_keys_from_its_environment(run, server, tmp_path):
    for version, text in enumerate((each for each in KEYS if isinstance(each, str)), 1):
        make_family(tmp_path / "files", 200 + version).save("family")
        result = run("publish", "piped", "family", SHRINKSHIP_SIGNING_KEY=text)
        assert f"Release {version} of piped" in result.stdout, result.stderr
        config = run("device-config", "piped", SHRINKSHIP_TRUSTED_KEY=text)
        assert body(keys.public_pem(PEM)).replace("\n", "\\n") in config.stdout
        assert "PRIVATE" not in result.output + config.output
    two = f"{server.signing_key}:{keys.make_key('second.pem')}:{FORMS['base64'](PEM)}"
    assert run("device-config", "piped", SHRINKSHIP_TRUSTED_KEY=two).stdout.count("BEGIN PUBLIC") == 3


def test_the_server_repeats_and_stores_none_from_a_client_that_does_not_check(server, tmp_path):
    server.ship("unchecked", make_family(tmp_path))
    admin, headers = f"{server.url}/v1/admin", {"Authorization": f"Bearer {server.token}"}
    answers = [
        urllib3.request("GET", f"{admin}/models/{TOKEN}/releases", headers=headers),
        urllib3.request("POST", f"{admin}/tokens", json={"name": TOKEN, "role": "admin"}, headers=headers),
        urllib3.request("POST", f"{admin}/tokens", json={"name": "a", "role": "admin", "reason": PEM}, headers=headers),
    ]
    assert [each.status for each in answers] == [404, 400, 201]
    assert not _PIECES.search(repr([[each.data for each in answers], server.client.audit()]))


def test_reprs_hold_none(server):
    assert not _PIECES.search(
        repr([NewToken("a", "admin", TOKEN), Location(Path(), DATABASE), vars(ss.Client(server.url, TOKEN))])
    )


def test_other_kinds_of_private_key_are_recognised_without_their_headers():
    curve, large = ec.generate_private_key(ec.SECP256R1()), rsa.generate_private_key(65537, 1024)
    texts = [pem_of(key, PrivateFormat.TraditionalOpenSSL) for key in (curve, large)]
    texts += [pem_of(large), pem_of(ed25519.Ed25519PrivateKey.generate()), pem_of(curve, PrivateFormat.OpenSSH)]
    assert {secret_in(body(text)) for text in texts} == {KEY}


@given(st.text(), st.sampled_from([each for each in SECRETS if isinstance(each, str) and len(each) != 48]), st.text())
def test_a_message_loses_a_secret_wherever_it_stands(before, secret, after):
    assert not _PIECES.search(redacted(f"{before}/{secret} {after}"))


@given(st.binary(min_size=32, max_size=32), st.from_regex(r"[\w./ -]{1,80}", fullmatch=True))
def test_hashes_paths_and_public_keys_are_no_secrets(digest, path):
    public = keys.public_pem(PEM)
    urls = ("http://localhost:8470/@team", "postgresql://user@host:5432/name", "ask ops@host at http://host:80")
    for text in (digest.hex(), base64.b64encode(digest).decode(), path, public, body(public), *urls):
        assert (secret_in(text), redacted(text)) == (None, text)
