import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from shrinkship.cli import main
from shrinkship.family import Family
from shrinkship.recipe import Function, RecipeTable, read_recipe
from shrinkship_bridge.errors import InputError
from shrinkship_registry.tiers import Tier
from tests.families import make_family

RECIPE = 'teacher = "mon modèle.py:teacher"\ntrain = "données/rows.npz"\nval = "mon modèle.py:val"\noutput = "out"\n'
MODEL = """
import torch
import shrinkship as ss
from recipe_neighbour import CLASSES

def teacher():
    model = torch.nn.Linear(CLASSES, CLASSES)
    model.weight.data = 9 * torch.eye(CLASSES)
    return model

def val():
    labels = torch.randint(CLASSES, (60,))
    return torch.eye(CLASSES)[labels], labels

def forgetful():
    teacher()

class Interrupted(ss.Classification):
    def lesson(self, teacher):
        raise KeyboardInterrupt
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = tmp_path / "projet d'été"
    (folder / "données").mkdir(parents=True)
    (folder / "mon modèle.py").write_text(MODEL, "utf-8-sig", newline="\r\n")
    (folder / "recipe_neighbour.py").write_text("CLASSES = 4")
    (folder / "broken.py").write_text("x = 1\ndef teacher(:")
    (folder / "text.npz").write_text("1,2,3")
    labels = np.arange(200) % 4
    np.savez(folder / "données" / "rows.npz", labels=labels, x=np.eye(4)[labels])
    np.savez(folder / "xy.npz", x=labels, y=labels)
    np.savez(folder / "objects.npz", x=np.array([{}]), labels=[0])
    return folder


def write(folder, text, encoding="utf-8", **options):
    (folder / "recipe.toml").write_text(text, encoding, **options)
    return folder / "recipe.toml"


def changed(line):
    """The usual recipe with a line added, in place of any that has the same key."""
    return "".join(each for each in RECIPE.splitlines(True) if each.split()[0] != line.split()[0]) + line


def run(folder, text, *options):
    return CliRunner().invoke(main, ["compress", str(write(folder, text)), *options], catch_exceptions=False)


def test_every_key_reaches_compress_from_a_file_saved_on_windows(folder):
    make_family(folder / "files").save(folder / "v0")
    text = f"""{RECIPE}
        previous = " v0/ "
        students = ["mon modèle.py : teacher"]
        runtimes = ["ONNXRuntime", "executorch"]
        max_minutes = 2
        effort = [90.5, 80]
        max_deviation = 0.1
        dynamic_shapes = [{{ 1 = [4, 64] }}]
        seed = 7
        task = {{ kind = "Next_Word", top_k = 5, vocabulary = "text.npz" }}
        assets = {{ "notes.txt" = "broken.py" }}
        [[tiers]]
        name = "entry"
        min_metric = 0.5
    """
    recipe = read_recipe(write(folder, text, "utf-8-sig", newline="\r\n"))
    assert recipe.teacher == recipe.students[0] == Function(folder / "mon modèle.py", "teacher")
    assert recipe.splits == {"train": folder / "données/rows.npz", "val": Function(folder / "mon modèle.py", "val")}
    assert recipe.task == ("next-word", {"top_k": 5, "vocabulary": folder / "text.npz"})
    assert recipe.options.pop("previous").record == Family.load(folder / "v0").record
    assert recipe.options == {
        "tiers": (Tier("entry", min_metric=0.5),),
        "runtimes": ("onnxruntime", "executorch"),
        "assets": {"notes.txt": folder / "broken.py"},
        "max_minutes": 2,
        "effort": (90.5, 80),
        "max_deviation": 0.1,
        "dynamic_shapes": [{1: (4, 64)}],
        "device": "cpu",
        "seed": 7,
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("minutes = 3", "no key 'minutes'. Did you mean 'max_minutes'?"),
        ("Seed = 3", "Did you mean 'seed'?"),
        ("zzz = 3", "It takes teacher, train"),
        ("max_minutes = nan", "`max_minutes`"),
        ('max_minutes = "ten"', "got `str` - at `max_minutes`"),
        ("max_minutes = 1,5", "line 5"),
        ('runtimes = ["tflite"]', "one of executorch, onnxruntime, not 'tflite'"),
        ('task = "regression"', "one of classification, verification, next-word"),
        ('[task]\nkind = "verification"\ntop_k = 3', "a verification task has no key 'top_k'"),
        ('[task]\nkind = "verification"\nfar = 2', "`task.far`"),
        ('[tiers]\nname = "a"', "double brackets"),
        ('[[tiers]]\nname = "a"\nmax_dorp = 0.1', "Did you mean 'max_drop'?"),
        ('[[tiers]]\nname = "a"\nseed = 1', "move it above"),
        ('[[tiers]]\nname = "a"\nmax_drop = 3', "for 3%, write 0.03"),
        ('[[tiers]]\nname = "a"\n[[tiers]]\nname = "b"', "match the same devices"),
        ("[[tiers]]\nmax_drop = 0.1", "give each [[tiers]] a name"),
        ('[[tiers]]\nname = "entrée"', "name a tier with 1 to 64 ASCII letters"),
        ('[assets]\nwords.txt = "broken.py"', "starts with 'words' in quotes"),
        ('teacher = "model.pt"', "must be file.py:function"),
        ('teacher = "mon modèle.py:techer"', "defines no 'techer'. Did you mean 'teacher'?"),
        ('teacher = "broken.py:teacher"', "broken.py, line 2"),
        ('test = "gone.npz"', "test: there is no file"),
        ('test = "données\\test.npz"', "with / between"),
        ('test = "text.npz"', "not written by numpy.savez"),
        ('test = "xy.npz"', "holds x, y"),
        ('output = "xy.npz/v1"', "xy.npz is a file"),
        ('previous = "données"', "no saved family"),
        ('previous = "./out"', "would replace the previous family"),
        ("assets = { logo = 'gone.png' }", "assets.logo: there is no file"),
        pytest.param("seed = " + "[" * 5000, "not valid TOML", id="nested"),
        pytest.param("# " + "x" * 1_000_000, "over 1 MB", id="huge"),
    ],
)
def test_a_mistake_is_named(folder, line, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        read_recipe(write(folder, changed(line)))


def test_an_empty_file_and_utf_16_are_named(folder):
    assert "give teacher, train, val, output" in run(folder, "").stderr
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_recipe(write(folder, RECIPE, "utf-16"))


def test_any_value_for_any_key_is_read_or_refused(folder):
    path = write(folder, RECIPE)
    words = st.sampled_from(["kind", "name", "classification", "a.py:b", "~nobody/x", "x" * 300, "."]) | st.text()
    values = st.recursive(
        words | st.integers() | st.floats(), lambda inner: st.lists(inner) | st.dictionaries(words, inner)
    )

    @given(st.sampled_from(RecipeTable.__struct_fields__), values)
    def read(key, value):
        try:
            assert read_recipe(path, **{key: value}).output.is_absolute()
        except InputError as error:
            refusals.append(str(error))

    refusals = []
    read()
    assert all(each.startswith(str(path)) for each in refusals)


def test_the_manuals_recipe_is_checked_without_torch_or_running_its_code(folder):
    manual = (Path(__file__).parents[1] / "docs" / "reference" / "recipes.md").read_text("utf-8")
    write(folder, manual.split("```toml")[1].split("```")[0])
    (folder / "model.py").write_text("from gone import load_teacher, validation_loader")
    (folder / "données").rename(folder / "data").joinpath("rows.npz").rename(folder / "data" / "train.npz")
    command = [sys.executable, "-X", "importtime", "-m", "shrinkship.cli", "compress", "recipe.toml", "--check"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    assert "valid" in done.stdout
    assert not re.search(r"\btorch\b", done.stderr)


def test_an_unmet_tier_fails_and_the_other_is_still_saved(folder):
    tiers = '[[tiers]]\nname = "roomy"\nmin_ram_mb = 4000\nmax_drop = 0.1\n[[tiers]]\nname = "tiny"\nmax_macs = 1'
    result = run(folder, RECIPE + tiers, "--minutes", "0.02", "-o", str(folder / "elsewhere"))
    assert result.exit_code == 1
    assert "Nothing meets tier 'tiny'" in result.stderr
    assert list(Family.load(folder / "elsewhere").record.floors) == ["roomy"]
    assert "Not every tier was met" in (folder / "elsewhere" / "report.html").read_text("utf-8")


def test_ctrl_c_says_how_to_resume_and_keeps_the_work(folder, tmp_path):
    for _ in range(2):
        result = run(folder, changed('task = "mon modèle.py:Interrupted"'))
        assert (result.exit_code, "again to resume" in result.stderr) == (130, True)
    assert len(list((tmp_path / "cache" / "shrinkship" / "searches").iterdir())) == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('teacher = "mon modèle.py:forgetful"', "returned nothing"),
        ('teacher = "mon modèle.py:CLASSES"', "is not a function"),
        ('task = "mon modèle.py:teacher"', "returned a Linear, and must return an ss.Task"),
        ('train = "objects.npz"', "more than arrays of numbers"),
    ],
)
def test_what_shows_only_in_running_is_named_too(folder, line, cause):
    result = run(folder, changed(line))
    assert (result.exit_code, cause in result.stderr) == (1, True)
