"""What several parts of the admin API share."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from shrinkship_bridge.errors import InputError, refuse_secrets
from shrinkship_bridge.protocol.basics import NAME_RULE, Name, matching

MAX_RELEASE = 2**31 - 1

Number = Annotated[int, Meta(ge=1, le=MAX_RELEASE)]
# Why someone did something, for the audit log. PostgreSQL stores no NUL in text.
Reason = Annotated[str, matching(r"^[^\x00]*$", "text with no NUL character", max_length=1000)]
ContractPrefix = Annotated[str, matching(r"^[0-9a-f]{4,64}$(?!\n)", "4 to 64 hex digits in lower case")]


def check_model_name(model: str) -> str:
    """Return `model` if it is a valid name.

    Raises:
        InputError: If it is not, or if it looks like a token or a key.
    """
    refuse_secrets(model=model)  # a token would pass for a name
    try:
        msgspec.convert(model, Name)
    except msgspec.ValidationError as error:
        raise InputError(f"{model!r} is no model name: use {NAME_RULE}") from error
    return model


class Problem(Struct, frozen=True):
    """The body of every refusal.

    Attributes:
        error: The cause, in words.
    """

    error: str
