"""Reading the Google Play Console's device export, as saved or as a spreadsheet saves it again."""

import csv
import functools
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.profile import RAM_CLASSES_MB, Profile, slug
from shrinkship_registry.admin.selection import Hardware

MAX_BYTES = 32 * 2**20
MAX_MODELS = 200_000
MAX_TITLE_LINES = 50
MAX_SDK_LEVELS = 40

_NAME_COLUMNS = ("Brand", "Device", "Model Name", "Form Factor")
# The layout of 2020 has these in place of the first two. It alone counts RAM in MiB: a Pixel 4 XL has 5466MB there, and
# 5730MB in later ones.
_COLUMNS_IN_2020 = {"Brand": "Manufacturer", "Device": "Model Code"}
_DECIMAL_MB, _MIB = 10**6, 2**20
_HARDWARE_COLUMNS = ("RAM (TotalMem)", "System on Chip", "ABIs", "Android SDK Versions")
_THOUSANDS_MARK = r"[,.'\u2019\s]"
# RAM is in whole megabytes, so a mark before three digits separates thousands in any locale.
_MB = rf"([1-9]\d{{0,2}}(?:{_THOUSANDS_MARK}\d{{3}}){{1,2}}|\d{{1,9}})(?:[.,]00?)?\s*(?:mi?b)?"
_RAM = re.compile(rf"{_MB}(?:\s*(?:[-\u2010-\u2015\u2212]|to)\s*{_MB})?", re.IGNORECASE)
# An app runs as the first of these that the device has. An x86 device lists the ARM ones that it only emulates.
_ABI_PRECEDENCE = ("x86_64", "arm64-v8a", "x86", "armeabi-v7a", "armeabi")
# The first SDK level of Android 1, 2 and so on to 13. Each later version has one level.
_FIRST_LEVELS = (1, 5, 11, 14, 21, 23, 24, 26, 28, 29, 30, 31, 33)


class Specs(NamedTuple):
    """`ram_mb` is the least and most that units report, in the export's own megabytes of `mb_bytes` each.

    An empty field is one that the export does not give.
    """

    chip: str
    ram_mb: tuple[int, ...]
    abi: str
    sdk_levels: tuple[int, ...]
    mb_bytes: int = _DECIMAL_MB

    def hardware(self) -> list[Hardware]:
        """Each profile that a unit may report: every RAM class in the range, with every Android version."""
        if not self.ram_mb or not self.abi:
            return []
        least, most = (_ram_class(self.ram_mb[end] * self.mb_bytes // _MIB) for end in (0, -1))
        systems = dict.fromkeys(map(os_of, self.sdk_levels))
        sizes = (size for size in RAM_CLASSES_MB if least <= size <= most)
        return [Hardware(self.chip, size, system, self.abi) for size in sizes for system in systems]


class PhoneModel(NamedTuple):
    """One row of the export."""

    brand: str
    device: str
    name: str
    form_factor: str
    specs: Specs


def read_export(path: Path) -> list[PhoneModel]:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 2**20} MB, which no device export is")
    text = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if text is None or data.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is not a text file: save it as CSV UTF-8")
    try:
        return parse_export(str(text))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def parse_export(text: str) -> list[PhoneModel]:
    lines = io.StringIO(text.replace("\0", ""), newline=None)
    header_line, separator, header = _find_header(lines)
    indexes = [_column_index(header, name) for name in _NAME_COLUMNS + _HARDWARE_COLUMNS]
    mb_bytes = _MIB if word_key(_COLUMNS_IN_2020["Device"]) in header else _DECIMAL_MB
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    specs_of, models = functools.cache(_specs), []
    try:
        for row in rows:
            if len(row) > len(header) and "".join(row[len(header) :]).strip():
                raise InputError(f"it has {len(row)} cells, and the header has {len(header)}")
            row += [""] * (len(header) + 1 - len(row))
            brand, device, name, form_factor, ram, chip, abis, levels = [" ".join(row[at].split()) for at in indexes]
            # Empty rows, notes and totals describe no hardware, and joined exports repeat the header.
            if (ram or chip or abis or levels) and abis.lower() != "abis":
                specs = specs_of(chip, ram, abis, levels, _MIB if "mib" in ram.lower() else mb_bytes)
                models.append(PhoneModel(brand, device, name, form_factor, specs))
            if len(models) > MAX_MODELS:
                raise InputError(f"an export has at most {MAX_MODELS:,} models")
    except (csv.Error, InputError) as error:
        raise InputError(f"line {header_line + rows.line_num}: {error}") from error
    if not models:
        raise InputError("it lists no devices")
    return models


def os_of(sdk_level: int) -> str:
    return f"android-{sum(first <= sdk_level for first in _FIRST_LEVELS) + max(sdk_level - _FIRST_LEVELS[-1], 0)}"


def word_key(text: str) -> str:
    """A column's name or a form factor for comparing: in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text)).lower()


def _find_header(lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """The header's line number, its separator and its columns. It takes no more of `lines` than that."""
    missing = list(_HARDWARE_COLUMNS)
    for number, line in zip(range(1, MAX_TITLE_LINES + 2), lines, strict=False):
        for separator in ",;\t|":
            header = [word_key(cell) for cell in next(csv.reader([line[:10_000]], delimiter=separator), [])]
            missing = min(missing, [name for name in _HARDWARE_COLUMNS if word_key(name) not in header], key=len)
            if not missing:
                if twice := [name for name in _HARDWARE_COLUMNS if header.count(word_key(name)) > 1]:
                    raise InputError(f"it has two columns named {twice[0]!r}")
                return number, separator, header
    raise InputError(f"this is no Play Console device export: it has no column {', '.join(map(repr, missing))}")


def _column_index(header: list[str], name: str) -> int:
    """A column's index. A missing one gets the index after the last, where each row has an empty cell added."""
    keys = map(word_key, (name, _COLUMNS_IN_2020.get(name, name)))
    return next((header.index(key) for key in keys if key in header), len(header))


def _specs(chip: str, ram: str, abis: str, levels: str, mb_bytes: int) -> Specs:
    # The export puts the maker's name first, and a device gives the chip's model alone.
    return Specs(slug(" ".join(chip.split()[1:]) or chip), _ram_mb(ram), _abi(abis), _sdk_levels(levels), mb_bytes)


def _ram_mb(cell: str) -> tuple[int, ...]:
    if not cell:
        return ()
    if not (found := _RAM.fullmatch(cell)):
        raise InputError(f"{cell[:40]!r} is no amount of RAM, such as 3618MB or 3618-7825MB")
    # The export has 0 where it does not know.
    return tuple(sorted({int(re.sub(_THOUSANDS_MARK, "", each)) for each in found.groups() if each} - {0}))


def _abi(cell: str) -> str:
    listed = re.findall(r"[^;,|\s]+", cell.lower())
    if not all(re.fullmatch(r"(arm|x86|mips|riscv)[\w-]{0,20}", each) for each in listed):
        raise InputError(f"{cell[:40]!r} is no list of ABIs, such as arm64-v8a;armeabi-v7a")
    return next((abi for abi in (*_ABI_PRECEDENCE, *listed) if abi in listed), "")


def _sdk_levels(cell: str) -> tuple[int, ...]:
    listed = re.findall(r"[^;,|\s]+", re.sub(r"[.,]0+$", "", cell))
    if len(listed) > MAX_SDK_LEVELS or not all(re.fullmatch(r"[1-9][0-9]?", each) for each in listed):
        raise InputError(f"{cell[:40]!r} is no list of SDK levels, such as 34;35")
    return tuple(sorted(set(map(int, listed))))


@functools.lru_cache(8192)
def _ram_class(ram_mb: int) -> int:
    return Profile(chip="", ram_mb=ram_mb, os="", abi="", runtimes=(), speed=0).coarse().ram_mb
