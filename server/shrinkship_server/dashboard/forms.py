"""Reading what a person typed, or what a link carries. A refusal names each wrong field and what it takes."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any, TypeVar, get_origin

import msgspec
from flask import request
from msgspec import Struct, inspect

from shrinkship_bridge.errors import InputError

T = TypeVar("T", bound=Struct)
Typed = Mapping[str, list[str]]

_ALIKE = 0.75  # as "teir" is to "tier"


class FormError(InputError):
    """`wrong` says what each refused field takes. It is empty if only their combination is refused."""

    def __init__(self, message: str, wrong: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.wrong = wrong or {}


def read_query(kind: type[T]) -> T:
    """The URL's query as a struct. An empty field counts as left out."""
    typed = known_fields(dict(request.args.lists()), kind.__struct_fields__)
    return convert_fields({name: values for name, values in typed.items() if values}, kind)


def known_fields(given: Typed, names: Collection[str]) -> Typed:
    """The fields in `names`, without spaces around their values, and without empty values.

    Others are ignored, because mail and chat programs add their own to links. But one that is nearly in `names` is
    refused: a misspelt "tier" would otherwise mean every tier.
    """
    for name in given.keys() - set(names):
        for meant in difflib.get_close_matches(name.lower(), names, 1, _ALIKE):
            raise FormError(f"the address has the field {name!r}, and this page knows only {meant!r}")
    return {name: [each.strip() for each in given[name] if each.strip()] for name in given if name in names}


def convert_fields(typed: Typed, kind: type[T]) -> T:
    """A field without values is None. Only one that is a tuple may have several."""
    values, wrong = {}, {}
    for field in msgspec.structs.fields(kind):
        if field.name not in typed and not field.required:
            continue
        texts = typed.get(field.name, [])
        distinct = list(dict.fromkeys(texts))
        given = texts if get_origin(field.type) is tuple or len(distinct) > 1 else next(iter(texts), None)
        try:
            values[field.name] = msgspec.convert(given, field.type, strict=False)
        except msgspec.ValidationError:
            repeated = len(distinct) > 1 and get_origin(field.type) is not tuple
            wrong[field.name] = "a single value" if repeated else rule_of(field.type)
    if wrong:
        raise FormError("; ".join(f"the field {name} takes {rule}" for name, rule in wrong.items()), wrong)
    try:
        return kind(**values)
    except ValueError as error:
        raise FormError(str(error)) from error


def rule_of(annotation: Any) -> str:
    """The values that a type allows, in words."""
    return _words(inspect.type_info(annotation))


def _words(kind: inspect.Type) -> str:
    match kind:
        case inspect.Metadata():
            return str((kind.extra_json_schema or {}).get("description") or _words(kind.type))
        case inspect.UnionType():
            return " or ".join(_words(each) for each in kind.types if not isinstance(each, inspect.NoneType))
        case inspect.VarTupleType():
            return _words(kind.item_type)
        case inspect.IntType() | inspect.FloatType():
            bounds = (("above", kind.gt), ("from", kind.ge), ("up to", kind.le))
            span = "".join(f" {word} {bound:,.0f}" for word, bound in bounds if bound is not None)
            return f"a {'whole ' if isinstance(kind, inspect.IntType) else ''}number{span}"
        case inspect.StrType():
            return f"text of up to {kind.max_length:,} characters" if kind.max_length else "text"
        case inspect.LiteralType():
            return f"one of {', '.join(map(str, kind.values))}"
        case inspect.DateType():
            return "a date such as 2026-01-31"
        case inspect.BoolType():
            return "true or false"
        case _:
            return "no value in an address"
