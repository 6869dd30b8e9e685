"""Running a recipe: call its functions, read its arrays, and compress."""

import functools
import importlib.util
import sys
import zipfile
import zlib
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from shrinkship.compression.compress import compress
from shrinkship.compression.graph.random_state import seed_all
from shrinkship.compression.tasks.base import Task
from shrinkship.compression.tasks.classification import Classification
from shrinkship.compression.tasks.next_word import NextWord
from shrinkship.compression.tasks.verification import Verification
from shrinkship.family import Family
from shrinkship.recipe import SPLITS, Function, Recipe
from shrinkship_bridge.errors import InputError

_TASKS = {"classification": Classification, "verification": Verification, "next-word": NextWord}


def run_recipe(recipe: Recipe) -> Family:
    module = functools.cache(_import)

    def call(function: Function) -> Any:
        _seed(recipe.options["seed"])
        target = getattr(module(function.file), function.name, None)
        if not callable(target) or isinstance(target, torch.nn.Module):
            raise InputError(f"{function.name} in {function.file} is not a function; name one that returns it")
        _seed(recipe.options["seed"])
        if (result := target()) is None:
            raise InputError(f"{function.name}() in {function.file} returned nothing")
        return result

    if isinstance(recipe.task, Function):
        task = call(recipe.task)
        if not isinstance(task, Task):
            raise InputError(f"{recipe.task.name}() returned a {type(task).__name__}, and must return an ss.Task")
    else:
        kind, arguments = recipe.task
        task = _TASKS[kind](**arguments)
    splits = {key: _arrays(each, key) if isinstance(each, Path) else call(each) for key, each in recipe.splits.items()}
    students = [call(each) for each in recipe.students]
    return compress(call(recipe.teacher), task=task, students=students, **splits, **recipe.options)


def _seed(seed: int) -> None:
    """So that two functions that make the same random split agree, and a second run finds the search to resume."""
    seed_all(seed)
    torch.manual_seed(seed)  # a GPU's too


def _arrays(path: Path, key: str) -> Any:
    """Several inputs go to the model by name, since their order in the file is an accident."""
    try:
        with np.load(path) as file:
            inputs = dict(file)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{key}: {path} is damaged, or holds more than arrays of numbers: {error}") from error
    labels = inputs.pop("labels", None)
    given = inputs if len(inputs) > 1 else inputs.popitem()[1]
    return (given, labels) if SPLITS[key] else given


def _import(path: Path) -> ModuleType:
    """The file can import its neighbours, as a script can."""
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    loader = SourceFileLoader(f"recipe_{zlib.crc32(bytes(path)):08x}", str(path))
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
