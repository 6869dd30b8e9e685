"""Where the fixtures are, and what making them and opening them both need."""

from pathlib import Path

VERSIONS = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))
ADMIN_TOKEN = "the-admin-token-of-the-fixtures"


def contents(folder):
    """Every file's bytes. Empty ones are locks."""
    return {path: data for path in folder.rglob("*") if path.is_file() and (data := path.read_bytes())}
