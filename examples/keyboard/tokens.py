"""Text to tokens. Training and the app share this file, so that they cannot disagree."""

import re
from collections.abc import Iterable, Mapping

TOKENIZER = "lower-case-words-1"  # part of the contract: rename it whenever this file's behaviour changes
SPECIAL = ["<start>", "<unknown>"]
START, UNKNOWN = 0, 1
WINDOW = 8


def split(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))


def encode(words: Iterable[str], numbers: Mapping[str, int]) -> list[int]:
    """The words' token numbers, after a window of START tokens, so that the first word has a context too."""
    return [START] * WINDOW + [numbers.get(word, UNKNOWN) for word in words]
