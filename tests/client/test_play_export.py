"""Device exports as the Play Console and spreadsheets save them. The devices are made up."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shrinkship.coverage import play_export
from shrinkship.coverage.play_export import PhoneModel, Specs, os_of, parse_export, read_export
from shrinkship_bridge.errors import InputError

HEADER = ["Brand", "Device", "Model Name", "RAM (TotalMem)", "Form Factor", "System on Chip", "ABIs"]
HEADER += ["Android SDK Versions", "Install base"]
ROWS = [
    ["acme", "007", 'Écran 6", Pro', "3618-7825MB", "Phone", "Acme AX100", "arm64-v8a;armeabi-v7a", "34;35", "1,200"],
    ["acme", "slate", "Slate", "1900MB", "Tablet", "Acme Fast 2", "armeabi;armeabi-v7a", "29", "0"],
]
MODELS = [
    PhoneModel("acme", "007", 'Écran 6", Pro', "Phone", Specs("ax100", (3618, 7825), "arm64-v8a", (34, 35))),
    PhoneModel("acme", "slate", "Slate", "Tablet", Specs("fast-2", (1900,), "armeabi-v7a", (29,))),
]


def saved(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def specs_with(column, cell):
    row = [cell if name == column else usual for name, usual in zip(HEADER, ROWS[0], strict=True)]
    return parse_export(saved([HEADER, row]))[0].specs


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_any_usual_way_of_saving_gives_the_same_models(tmp_path, encoding, delimiter, ending):
    (tmp_path / "export.csv").write_bytes(saved(delimiter=delimiter, lineterminator=ending).encode(encoding))
    assert read_export(tmp_path / "export.csv") == MODELS


def test_titles_gaps_totals_and_other_column_orders_change_nothing():
    header = [f" {name.upper()} " for name in HEADER]
    rows = [["Devices; March"], [], header, ROWS[0], [""] * 9, header, ROWS[1], ["Total", *[""] * 7, "1200"]]
    assert parse_export("sep=;\n" + saved([["", *row[::-1], ""] for row in rows], delimiter=";")) == MODELS


def test_spaces_that_do_not_break_are_spaces():
    assert parse_export(saved().replace(" ", "\u00a0")) == MODELS


@pytest.mark.parametrize(
    "cell", ["3,618-7,825MB", "3.618 \u2013 7.825 mb", "3\u202f618MB-7'825MB", "7825-3618", "3618.0 to 7825,00"]
)
def test_ram_is_read_in_any_locale(cell):
    assert specs_with("RAM (TotalMem)", cell).ram_mb == (3618, 7825)


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("RAM (TotalMem)", "3.6"),
        ("RAM (TotalMem)", "Jan-18"),
        ("ABIs", "450"),
        ("Android SDK Versions", "3435"),
        ("Android SDK Versions", "3.2"),
    ],
)
def test_a_cell_that_cannot_be_read_is_named_with_its_line(column, cell):
    with pytest.raises(InputError, match=f"line 2: '{cell}' is no"):
        specs_with(column, cell)


def test_a_model_is_asked_about_in_each_ram_class_and_android_version():
    kinds = Specs("ax100", (3618, 7825), "arm64-v8a", (31, 32, 33)).hardware()
    assert [(each.ram_mb, each.os) for each in kinds] == [
        (ram, system) for ram in (4096, 6144, 8192) for system in ("android-12", "android-13")
    ]


def classes(model):
    return sorted({each.ram_mb for each in model.specs.hardware()})


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("6442MB", [6144]),
        ("2147-4295MB", [2048, 3072, 4096]),
        ("8590MB", [8192]),
        ("6500MB", [8192]),
        ("6200 MiB", [8192]),
    ],
)
def test_a_recent_export_counts_ram_in_decimal_megabytes(cell, expected):
    assert classes(PhoneModel("", "", "", "", specs_with("RAM (TotalMem)", cell))) == expected


def test_the_layout_of_2020_has_other_names_and_counts_ram_in_mebibytes():
    header = ["Manufacturer", "Model Name", "Model Code", *HEADER[3:8]]
    [model] = parse_export(saved([header, ["Acme", "Slate", "slate_2", "4096-4200MB", *ROWS[1][4:8]]]))
    assert (model[:4], classes(model)) == (("Acme", "slate_2", "Slate", "Tablet"), [4096, 6144])


def test_the_brand_is_preferred_to_the_manufacturer():
    assert parse_export(saved([["Manufacturer", *HEADER], *(["Maker", *row] for row in ROWS)])) == MODELS


def test_sdk_levels_become_android_versions():
    versions = {19: 4, 22: 5, 23: 6, 25: 7, 27: 8, 28: 9, 29: 10, 30: 11, 32: 12, 33: 13, 34: 14, 36: 16}
    assert {level: os_of(level) for level in versions} == {level: f"android-{v}" for level, v in versions.items()}


def test_an_x86_device_is_not_taken_for_the_arm_one_that_it_emulates():
    assert specs_with("ABIs", "armeabi;armeabi-v7a;x86").abi == "x86"
    assert specs_with("ABIs", "ARM64-V8A; X86_64").abi == "x86_64"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "no Play Console device export"),
        (saved([HEADER[:-2]]).encode(), "no column 'Android SDK Versions'$"),
        (saved([[*HEADER, "abis"]]).encode(), "two columns named 'ABIs'"),
        (saved([HEADER]).encode(), "lists no devices"),
        (saved([HEADER, [*ROWS[0], "more"]]).encode(), "line 2: it has 10 cells"),
        (saved().encode() + b'acme,"cut', "line 4: unexpected end"),
        (b"PK\x03\x04 a workbook", "save it as CSV"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(tmp_path, data, message):
    (tmp_path / "export.csv").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_export(tmp_path / "export.csv")


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_MODELS"])
def test_an_export_past_a_limit_is_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(play_export, limit, 1)
    (tmp_path / "export.csv").write_text(saved(), "utf-8")
    with pytest.raises(InputError, match=r"is over|at most"):
        read_export(tmp_path / "export.csv")


@given(st.sampled_from(HEADER), st.text() | st.text("0123456789,.;- MB\u00b2\u0663"))
def test_any_cell_is_read_or_refused(column, cell):
    try:
        kinds = specs_with(column, cell).hardware()
    except InputError:
        return
    assert all(each.os.startswith("android-") and each.ram_mb >= 512 for each in kinds)
