"""TLS on loopback, with a certificate that only the test trusts."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from shrinkship import keys
from tests.bridge.proxy import proxying


def certify(folder):
    """A self-signed certificate for 127.0.0.1, which serves as its own authority."""
    key, now = keys.load_key(keys.make_key(folder / "tls.key")), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test authority"), timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
    builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    (folder / "tls.crt").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    return context


@pytest.fixture
def proxy(server, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "tls.crt"))
    with proxying(server.url, certify(tmp_path)) as proxy:
        yield proxy


def test_an_update_over_https_resumes_a_cut_and_reports(app, proxy):
    def cut_first_tries(exchange):
        if exchange.is_patch and exchange.status == 200:
            exchange.cut_at = len(exchange.body) // 2

    app.publish()
    proxy.spoil = cut_first_tries
    assert app.url.startswith("https://")
    assert app.gives_output_of(app.installed(), 1)
    assert proxy.reports("trial")


@pytest.mark.parametrize("wrong", ["authority", "host"])
def test_a_certificate_from_another_authority_or_for_another_host_is_refused(app, proxy, monkeypatch, wrong):
    app.publish()
    if wrong == "authority":
        monkeypatch.delenv("SSL_CERT_FILE")
    else:
        app.url = app.url.replace("127.0.0.1", "localhost")
    assert "certificate verify failed" in app.open().update().reason
    assert not proxy.exchanges


def test_an_https_offer_cannot_send_the_device_to_plain_http(app, proxy):
    app.publish()
    proxy.edit_offers(lambda offer: offer.update(files=f"{app.server.url}/v1/files/"))
    assert "use HTTPS" in app.open().update().reason
