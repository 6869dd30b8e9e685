"""A manifest travels packed, and plain if that fails in any way."""

import tracemalloc
import zlib

import pytest

from shrinkship_bridge.errors import FormatError
from shrinkship_bridge.protocol.packed import unpack
from tests.bridge.proxy import flipped

BOMB = zlib.compress(bytes(2**24))
SPOILED = {
    "a server of 0.1.0": lambda body: (404, b""),
    "damaged": lambda body: (200, flipped(body, 50)),
    "another manifest": lambda body: (200, zlib.compress(b"a\0b\0c")),
    "longer than the plain one": lambda body: (200, BOMB),
}


def manifests(proxy):
    return [each for each in proxy.exchanges if each.is_manifest]


def test_an_update_packs_its_manifest_against_the_held_one(app, proxy):
    plain = app.publish().info.manifest.size
    model = app.installed()
    app.publish()
    assert model.update().status == "pending"
    first, second = (len(each.body) for each in manifests(proxy))
    assert second < 0.75 * first < plain / 2


@pytest.mark.parametrize("kind", SPOILED)
def test_the_plain_manifest_follows_a_packed_one_that_fails(app, proxy, kind):
    def spoil(exchange):
        if exchange.is_packed:
            exchange.status, exchange.body = SPOILED[kind](exchange.body)

    app.publish()
    proxy.spoil = spoil
    assert app.open().update().status == "activated"
    assert [each.is_packed for each in manifests(proxy)] == [True, False]


def test_a_busy_server_is_not_asked_for_the_plain_one_too(app, proxy):
    def refuse(exchange):
        if exchange.is_packed:
            exchange.status, exchange.headers = 503, {"Retry-After": 60}

    app.publish()
    proxy.spoil = refuse
    assert app.open().update().status == "failed"
    assert len(manifests(proxy)) == 1


def test_a_bomb_is_not_inflated():
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match="right length"):
            unpack(BOMB, b"", 20_000)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
