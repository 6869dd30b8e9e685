"""What several parts of the admin API share."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.wire import Name

MAX_RELEASE = 2**31 - 1

Number = Annotated[int, Meta(ge=1, le=MAX_RELEASE)]
# Why someone did something, for the audit log. PostgreSQL stores no NUL in text.
Reason = Annotated[str, Meta(max_length=1000, pattern=r"^[^\x00]*$")]


def check_model_name(model: str) -> str:
    try:
        msgspec.convert(model, Name)
    except msgspec.ValidationError as error:
        raise InputError(f"{model!r} is no model name: use up to 64 letters, digits, '.', '-' and '_'") from error
    return model


class Problem(Struct, frozen=True):
    """The body of every refusal."""

    error: str
