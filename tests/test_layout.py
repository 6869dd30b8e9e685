"""Rules for the code as a whole: no import cycle, and a docstring on every public name."""

import graphlib
import inspect
import re
from pkgutil import resolve_name

import grimp

import shrinkship
import shrinkship_bridge
from shrinkship_registry.admin.rollouts import Rollout

PACKAGES = ("shrinkship", "shrinkship_server", "shrinkship_registry", "shrinkship_bridge")
# Public besides what the two packages export: a module stands for all that it defines.
ALSO_PUBLIC = (
    "shrinkship.coverage:Coverage",
    "shrinkship.coverage:CoverageGroup",
    "shrinkship.coverage:ModelCoverage",
    "shrinkship.fleet",
    "shrinkship.keys",
    "shrinkship.simulation",
    "shrinkship_bridge.patch:apply_patch",
)
INTERNAL = "shrinkship.compression.graph"  # `Student.network` gives the compressor's own graph, which is not an API


def test_no_module_is_on_an_import_cycle():
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)  # with imports in functions and under TYPE_CHECKING
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules  # a CycleError lists the cycle


def is_ours(value):
    return (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__.split(".")[0] in PACKAGES


def defined_in(module):
    public = (value for name, value in vars(module).items() if not name.startswith("_"))
    return [value for value in public if is_ours(value) and value.__module__ == module.__name__]


def methods_of(cls):
    """The public methods and properties that the class or one of our base classes defines, as plain functions."""
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        for attribute in ("fget", "func", "__func__"):  # a property, a cached one, a class or static method
            member = getattr(member, attribute, member)
        if not name.startswith("_") and inspect.isfunction(member) and is_ours(member):
            yield member


def returned_by(function):
    function = inspect.unwrap(function)
    names = re.findall(r"\w+", str(function.__annotations__.get("return")))
    return [found for name in names if is_ours(found := function.__globals__.get(name))]


def public_api():
    """The exported classes and functions, their methods, and the classes that any of those return."""
    todo = [getattr(package, name) for package in (shrinkship, shrinkship_bridge) for name in package.__all__]
    for value in map(resolve_name, ALSO_PUBLIC):
        todo += defined_in(value) if inspect.ismodule(value) else [value]
    found = set()
    while todo:
        if (value := todo.pop()) not in found and not value.__module__.startswith(INTERNAL):
            found.add(value)
            todo += methods_of(value) if inspect.isclass(value) else returned_by(value)
    return found


def docstring_fault(value):
    # A class does not inherit its base's docstring, and the one that `dataclass` writes is only a signature.
    text = vars(value).get("__doc__") if inspect.isclass(value) else inspect.getdoc(value)
    if not text or text.startswith(f"{value.__name__}("):
        return "has no docstring"
    function = vars(value).get("__init__") if inspect.isclass(value) else value
    if not inspect.isfunction(function) or Exception in getattr(value, "__mro__", ()):  # only we construct errors
        return None
    words = {"self", "cls", *re.findall(r"\w+", f"{text} {function.__doc__}")}
    unnamed = [name for name in inspect.signature(function).parameters if name not in words]
    return f"does not name {', '.join(unnamed)}" if unnamed else None


def test_every_public_name_has_a_docstring_that_names_its_parameters():
    api = public_api()
    assert {shrinkship.compress, shrinkship.Client.publish, shrinkship_bridge.Model.run, Rollout.rules.fget} <= api
    faults = [f"{each.__module__}.{each.__qualname__} {fault}" for each in api if (fault := docstring_fault(each))]
    assert not faults, "\n".join(sorted(faults))
