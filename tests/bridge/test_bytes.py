"""Results and reports count all that a device fetched, and count it once."""

import gzip

from msgspec.structs import replace

from shrinkship.family import Family
from tests.bridge.proxy import flipped
from tests.families import make_family


def travelled(exchanges):
    return sum(len(each.body[: each.cut_at]) for each in exchanges if each.status in (200, 206))


def reported(proxy):
    return [each["downloaded_bytes"] for each in proxy.reports("trial")]


def test_an_install_counts_its_check_in_as_it_travelled_and_its_manifest_and_assets(app, proxy):
    app.publish()

    def compress(exchange):
        if exchange.is_offer:
            exchange.body, exchange.headers = gzip.compress(exchange.body), {"Content-Encoding": "gzip"}

    proxy.spoil = compress
    result = app.open().update()
    assert [result.downloaded_bytes] == reported(proxy) == [travelled(proxy.exchanges)]


def test_a_patch_that_failed_counts_too(app, proxy):
    app.publish()
    model = app.installed()
    app.publish()

    def damage_the_first(exchange):
        if exchange.is_patch:
            exchange.body, proxy.spoil = flipped(exchange.body, 20), None

    proxy.spoil, proxy.exchanges = damage_the_first, []
    result = model.update()
    total = travelled(proxy.exchanges)
    assert (result.status, result.patched, result.downloaded_bytes) == ("pending", False, total)
    model.reload()
    model.update()
    assert reported(proxy) == [total]


def test_a_manifest_is_fetched_once_however_often_the_app_declines_and_is_counted_later(app, proxy):
    app.publish()
    declined = [app.open().update(allow=lambda _: False).downloaded_bytes for _ in range(3)]
    manifest = travelled(each for each in proxy.exchanges if each.is_manifest)
    assert declined == [len(proxy.exchanges[0].body) + manifest, 0, 0]
    proxy.exchanges = []
    assert app.open().update().downloaded_bytes == travelled(proxy.exchanges)
    assert reported(proxy) == [travelled(proxy.exchanges) + manifest]


def test_two_trials_share_no_byte(app, proxy):
    family = make_family(app.folder / "v1")
    small, large = family.record.variants
    wrong = replace(small, signed=replace(small.signed, sample=large.signed.sample))
    app.server.ship(app.name, Family(replace(family.record, variants=(wrong, large)), family.paths))
    result = app.open().update()
    assert len(reported(proxy)) == 2
    assert sum(reported(proxy)) == result.downloaded_bytes == travelled(proxy.exchanges)


def test_a_report_does_not_say_where_a_download_broke_off(app, proxy):
    app.publish()

    def cut_then_ignore_the_range(exchange):
        if exchange.is_patch and not whole:
            exchange.cut_at = 1234
            whole.append(exchange.body)
        elif exchange.status == 206:
            exchange.status, exchange.body = 200, whole[0]

    proxy.spoil, whole = cut_then_ignore_the_range, []
    assert app.open().update().downloaded_bytes == travelled(proxy.exchanges)
    assert reported(proxy) == [travelled(proxy.exchanges) - 1234 + 2048]
