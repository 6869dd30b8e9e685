from itertools import product
from textwrap import indent

import pytest

from shrinkship import keys
from shrinkship_bridge.errors import InputError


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


def test_a_key_given_in_place_of_its_path_stays_out_of_the_error(tmp_path):
    with pytest.raises(InputError, match="not the key itself") as error:
        keys.load_key(keys.make_key(tmp_path / "signing.pem").read_text())
    assert "BEGIN" not in str(error.value)


def test_a_key_under_a_file_is_not_said_to_exist(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        keys.make_key(tmp_path / "file/signing.pem")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert keys.make_key("~/clé privée.pem") == tmp_path / "clé privée.pem"
    assert keys.public_pem("~/clé privée.pem") == keys.public_pem(tmp_path / "clé privée.pem")
