from itertools import product
from textwrap import indent

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, Encoding, NoEncryption, PrivateFormat
from hypothesis import given
from hypothesis import strategies as st

from shrinkship import keys
from shrinkship_bridge.errors import InputError
from tests.client.key_forms import FORMS


def test_a_key_is_private_and_never_replaced(tmp_path):
    path = keys.make_key(tmp_path / "signing.pem")
    before = path.read_bytes()
    with pytest.raises(InputError, match="already exists"):
        keys.make_key(path)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (before, 0o600)
    assert list(tmp_path.iterdir()) == [path]


def test_keys_saved_on_windows_still_load(tmp_path):
    private = keys.make_key(tmp_path / "signing.pem")
    public = keys.public_pem(private)
    for text, encoding in product((private.read_text(), public, indent(public, "  ")), ("utf-8-sig", "utf-16")):
        (tmp_path / "saved.pem").write_text(text, encoding, newline="\r\n")
        assert keys.public_pem(tmp_path / "saved.pem") == public
    with pytest.raises(InputError, match="no unencrypted private key"):
        keys.load_key(tmp_path / "saved.pem")


@pytest.mark.parametrize("form", FORMS)
def test_a_keys_text_stands_for_its_file_in_any_form(tmp_path, form):
    private = keys.make_key(tmp_path / "signing.pem")
    public = keys.public_pem(private)
    for text in (private.read_text(), public):
        mangled = FORMS[form](text)
        (tmp_path / "saved").write_bytes(mangled if isinstance(mangled, bytes) else mangled.encode())
        assert keys.public_keys(mangled) == keys.public_keys([mangled, tmp_path / "saved"]) == (public,)
    assert keys.public_halves(keys.private_keys(FORMS[form](private.read_text()))) == (public,)


def test_one_text_may_hold_several_keys(tmp_path):
    paths = [keys.make_key(tmp_path / name) for name in ("first", "second")]
    assert keys.public_keys("".join(path.read_text() for path in paths)) == keys.public_keys(paths)
    assert len(keys.public_keys(paths)) == 2


def test_a_key_from_openssl_loads_and_other_kinds_are_named():
    key = ec.generate_private_key(ec.SECP256R1())
    parameters = b"-----BEGIN EC PARAMETERS-----\nBggqhkjOPQMBBw==\n-----END EC PARAMETERS-----\n"
    text = parameters + key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
    assert keys.load_key(text).private_numbers() == key.private_numbers()
    with pytest.raises(InputError, match="unencrypted"):
        keys.load_key(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, BestAvailableEncryption(b"secret")))
    other = ec.generate_private_key(ec.SECP384R1())
    with pytest.raises(InputError, match="not an ECDSA P-256"):
        keys.load_key(other.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))


@given(st.none() | st.binary() | st.text() | st.text("-BEGIN KYD\\n\n=0M~"))
def test_anything_else_is_refused(value):
    with pytest.raises(InputError):
        keys.private_keys(value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.pem: No such file"):
        keys.load_key(tmp_path / "absent.pem")


def test_a_key_under_a_file_is_not_said_to_exist(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        keys.make_key(tmp_path / "file/signing.pem")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert keys.make_key("~/clé privée.pem") == tmp_path / "clé privée.pem"
    assert keys.public_pem("~/clé privée.pem") == keys.public_pem(tmp_path / "clé privée.pem")
