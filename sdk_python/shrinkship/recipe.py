"""A recipe: the arguments of `compress` as a TOML file. Reading one checks all of it, and runs none of it."""

import difflib
import symtable
import tomllib
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from shrinkship.family import Family
from shrinkship_bridge.errors import InputError, ShrinkshipError
from shrinkship_bridge.protocol.basics import MB, NAME_RULE, Count, Name, cause_of, matching
from shrinkship_bridge.protocol.runtimes import DEFAULT_RUNTIME, RUNTIMES
from shrinkship_registry.tiers import Tier, check_tiers

MAX_BYTES = MB
MAX_MINUTES = 365 * 24 * 60
Work = Annotated[float, Meta(gt=0, le=60 * MAX_MINUTES)]
_PLAIN_OPTIONS = ("max_minutes", "effort", "max_deviation", "dynamic_shapes", "device", "seed")
# Each key that names data, and whether that data has labels.
SPLITS = {"train": True, "val": True, "test": True, "unlabeled": False, "example_inputs": False}

Share = Annotated[float, Meta(ge=0, le=1)]


# What a task's table leaves out stays unset, so that the task's own default holds.
class ClassificationTask(Struct, tag_field="kind", tag="classification"):
    temperature: Annotated[float, Meta(gt=0, le=1000)] | UnsetType = UNSET
    hard_weight: Share | UnsetType = UNSET
    labels: list[str] | UnsetType = UNSET


class VerificationTask(Struct, tag_field="kind", tag="verification"):
    far: Annotated[float, Meta(gt=0, lt=1)] | UnsetType = UNSET


class NextWordTask(Struct, tag_field="kind", tag="next-word"):
    top_k: Annotated[int, Meta(ge=1)] | UnsetType = UNSET
    vocabulary: str | UnsetType = UNSET
    tokenizer: str | UnsetType = UNSET
    hard_weight: Share | UnsetType = UNSET


TASKS = {str(each.__struct_config__.tag): each for each in (ClassificationTask, VerificationTask, NextWordTask)}


class RecipeTable(Struct):
    """A recipe's top-level TOML table, as it is written."""

    teacher: str
    train: str
    val: str
    output: str
    test: str | None = None
    unlabeled: str | None = None
    example_inputs: str | None = None
    students: tuple[str, ...] = ()
    task: ClassificationTask | VerificationTask | NextWordTask | str = msgspec.field(default_factory=ClassificationTask)
    tiers: tuple[Tier, ...] = (Tier("all"),)
    previous: str | None = None
    assets: dict[str, str] = {}
    max_minutes: Annotated[float, Meta(gt=0, le=MAX_MINUTES)] = 10
    effort: Work | Annotated[tuple[Work, ...], Meta(min_length=1)] | None = None
    max_deviation: Annotated[float, Meta(gt=0)] | None = None
    runtimes: Annotated[tuple[str, ...], Meta(min_length=1)] = (DEFAULT_RUNTIME,)
    dynamic_shapes: list[dict[int, tuple[Count, Count]]] | None = None
    device: Annotated[str, matching(r"^(cpu|mps|cuda(:\d+)?)$", "cpu, mps, cuda or cuda:N")] = "cpu"
    seed: Count = 0


class Function(Struct, frozen=True):
    """Something in a Python file to call with no arguments."""

    file: Path
    name: str


class Recipe(Struct):
    """A checked recipe, with its paths resolved.

    A split is a function or an .npz file. A built-in task is its kind and its arguments.
    """

    teacher: Function
    students: list[Function]
    splits: dict[str, Function | Path]
    task: Function | tuple[str, dict[str, Any]]
    options: dict[str, Any]
    output: Path


def read_recipe(path: Path, **overrides: object) -> Recipe:
    """Paths count from the recipe's folder. `overrides` replace its keys."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is over {MAX_BYTES // MB} MB, so it is no recipe")
        return _resolve(_checked_table(tomllib.loads(path.read_text("utf-8-sig")) | overrides), path.absolute().parent)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    except (ShrinkshipError, ValueError, OSError, RuntimeError) as error:  # pathlib raises the last three
        raise InputError(f"{path}: {cause_of(error).replace('`$.', '`')}") from error


def _checked_table(table: dict[str, Any]) -> RecipeTable:
    _check_keys(table, RecipeTable.__struct_fields__, "the recipe")
    if isinstance(task := table.get("task"), str) and ":" not in task:
        table["task"] = task = {"kind": task}
    if isinstance(task, dict):
        task["kind"] = _one_of(str(task.get("kind", "")), TASKS, "the task's kind")
        _check_keys(task, ("kind", *TASKS[task["kind"]].__struct_fields__), f"a {task['kind']} task")
    if isinstance(tiers := table.get("tiers"), dict):
        raise InputError("start each tier with [[tiers]], in double brackets, and give it a name")
    for tier in tiers if isinstance(tiers, list) else ():
        if isinstance(tier, dict):
            _check_keys(tier, Tier.__struct_fields__, "a tier")
            if "name" not in tier:
                raise InputError('give each [[tiers]] a name, as in name = "entry"')
            _check_name(tier["name"], "a tier")
    for name, file in assets.items() if isinstance(assets := table.get("assets"), dict) else ():
        _check_name(name, "an asset")
        if isinstance(file, dict):
            raise InputError(f'put the name of the asset that starts with {name!r} in quotes, as in "words.txt" = ...')
    if missing := [
        each.name for each in msgspec.structs.fields(RecipeTable) if each.required and each.name not in table
    ]:
        raise InputError(f"give {_joined(missing)}, above the first [table]")
    return msgspec.convert(table, RecipeTable, str_keys=True)


def _resolve(keys: RecipeTable, folder: Path) -> Recipe:
    output = _path(folder, keys.output, "output")
    if blocker := next((each for each in (output, *output.parents) if each.is_file()), None):
        raise InputError(f"output must be a folder, and {blocker} is a file")
    previous = None if keys.previous is None else _path(folder, keys.previous, "previous")
    if previous == output:
        raise InputError("output would replace the previous family; give it a folder of its own")
    tiers = check_tiers(keys.tiers, is_share=not isinstance(keys.task, str))
    runtimes = (_one_of(each, RUNTIMES, "a runtime") for each in keys.runtimes)
    return Recipe(
        teacher=_function(folder, keys.teacher, "teacher"),
        students=[_function(folder, each, "students") for each in keys.students],
        splits={key: _split(folder, text, key) for key in SPLITS if (text := getattr(keys, key)) is not None},
        task=_function(folder, keys.task, "task") if isinstance(keys.task, str) else _task(folder, keys.task),
        options={
            "tiers": tiers,
            "runtimes": tuple(dict.fromkeys(runtimes)),
            "assets": {name: _file(folder, text, f"assets.{name}") for name, text in keys.assets.items()},
            "previous": previous and Family.load(previous),
            **{key: getattr(keys, key) for key in _PLAIN_OPTIONS},
        },
        output=output,
    )


def _task(folder: Path, table: Struct) -> tuple[str, dict[str, Any]]:
    arguments = msgspec.to_builtins(table)
    if "vocabulary" in arguments:
        arguments["vocabulary"] = _file(folder, arguments["vocabulary"], "task.vocabulary")
    return arguments.pop("kind"), arguments


def _check_name(name: object, what: str) -> None:
    try:
        msgspec.convert(name, Name)
    except msgspec.ValidationError as error:
        raise InputError(f"name {what} with {NAME_RULE}, not {name!r}") from error


def _split(folder: Path, text: str, key: str) -> Function | Path:
    if not text.strip().lower().endswith(".npz"):
        return _function(folder, text, key)
    path = _file(folder, text, key)
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
    except zipfile.BadZipFile as error:
        raise InputError(f"{key}: {path} is damaged, or was not written by numpy.savez") from error
    if (SPLITS[key] and "labels" not in names) or not set(names) - {"labels"}:
        raise InputError(
            f"{key}: {path} holds {', '.join(names) or 'nothing'}; save it as numpy.savez(path, inputs=x, labels=y)"
        )
    return path


def _function(folder: Path, text: str, key: str) -> Function:
    file, _, name = (part.strip() for part in text.rpartition(":"))
    if not file.lower().endswith(".py") or not name.isidentifier():
        raise InputError(f"{key} is {text!r}, and must be file.py:function{' or file.npz' if key in SPLITS else ''}")
    path = _file(folder, file, key)
    source = path.read_bytes()
    try:
        symbols = symtable.symtable(source, str(path), "exec").get_symbols()  # type: ignore[arg-type]
    except SyntaxError as error:
        raise InputError(f"{key}: {path}, line {error.lineno}: {error.msg}") from error
    defined = [each.get_name() for each in symbols if each.is_assigned() or each.is_imported()]
    if name not in defined and b"import *" not in source:
        raise InputError(f"{key}: {path} defines no {name!r}{_suggestion(name, defined)}")
    return Function(path, name)


def _file(folder: Path, text: str, key: str) -> Path:
    if not (path := _path(folder, text, key)).is_file():
        raise InputError(f"{key}: there is no file {path}")
    return path


def _path(folder: Path, text: str, key: str) -> Path:
    if not (text := text.strip()) or any(letter < " " or letter == "\\" for letter in text):
        raise InputError(f"{key} is {text!r}, and must be a path, with / between its folders")
    return (folder / Path(text).expanduser()).resolve()


def _check_keys(table: dict[str, Any], keys: Collection[str], where: str) -> None:
    for key in table:
        if key not in keys and key in RecipeTable.__struct_fields__:
            raise InputError(f"{key} is not a key of {where}: move it above the first [table]")
        if key not in keys:
            raise InputError(f"{where} has no key {key!r}{_suggestion(key, keys) or f'. It takes {_joined(keys)}'}")


def _one_of(text: str, choices: Collection[str], what: str) -> str:
    if (choice := text.strip().lower().replace("_", "-")) not in choices:
        raise InputError(f"{what} is one of {_joined(choices)}, not {text!r}")
    return choice


def _suggestion(word: str, choices: Collection[str]) -> str:
    return "".join(f". Did you mean {each!r}?" for each in difflib.get_close_matches(word.lower(), choices, 1))


def _joined(words: Collection[str]) -> str:
    return ", ".join(words)
