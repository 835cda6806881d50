"""The numba options that every kernel shares."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import extending, njit

# Kernels allocate nothing, so they can do without numba's reference counts, which threads would fight over.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_FINGERPRINT = hashlib.sha256(_SOURCES).hexdigest()[:12]


def kernel(function: Callable[..., None]) -> Any:
    """Compile `function` on its first call, to run without the GIL, and keep the result on disk."""
    # Numba watches only the kernel's own file. A new name makes it notice an edit to a subroutine too.
    function.__qualname__ += f"_{_FINGERPRINT}"
    try:
        return njit(nogil=True, cache=True, **_OPTIONS)(function)
    except RuntimeError:  # There is no writable folder for the cache.
        return njit(nogil=True, **_OPTIONS)(function)


def subroutine(function: Callable[..., Any]) -> Any:
    """Make `function` callable from kernels, and from nowhere else."""
    options: dict[str, Any] = {**_OPTIONS, "no_cpython_wrapper": True}
    return njit(**options)(function)


def intrinsic(function: Callable[..., Any]) -> Any:
    """Numba's decorator, without its annotations, which describe the code generator and not the call."""
    return extending.intrinsic(function)
