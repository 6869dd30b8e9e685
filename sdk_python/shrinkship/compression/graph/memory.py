"""Gives freed memory back to the system."""

import ctypes
import platform


def release_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB, which grows by gigabytes while every stage has tensors of new sizes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
