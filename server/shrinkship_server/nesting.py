"""The limit on how deep a JSON body may nest. No I/O."""

from itertools import accumulate

from shrinkship_bridge.errors import InputError

MAX_DEPTH = 32
_STEPS = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)
_OTHERS = bytes(each for each in range(256) if each not in _STEPS)


def check_nesting(data: bytes) -> None:
    """The decoder recurses, even through fields that it ignores, and its own limit differs between Pythons."""
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return
    outside_strings = b"".join(data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    if MAX_DEPTH + 1 in accumulate(map(_STEPS.__getitem__, outside_strings.translate(None, _OTHERS))):
        raise InputError(f"the request nests more than {MAX_DEPTH} levels deep")
