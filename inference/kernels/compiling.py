"""The numba options that every kernel shares."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba import extending, njit
from numba.core import caching, serialize

# Kernels allocate nothing, so they can do without numba's reference counts, which threads would fight over.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_FINGERPRINT = hashlib.sha256(_SOURCES).hexdigest()[:12]


class _Checksummed(caching.CompileResultCacheImpl):
    """Machine code with a checksum: to run damaged code would end the process."""

    def reduce(self, cres: Any) -> tuple[bytes, bytes]:
        code = serialize.dumps(super().reduce(cres))
        return code, hashlib.sha256(code).digest()

    def rebuild(self, target_context: Any, payload: tuple[bytes, bytes]) -> Any:
        code, checksum = payload
        is_whole = hashlib.sha256(code).digest() == checksum
        return super().rebuild(target_context, pickle.loads(code)) if is_whole else None


class _Cache(caching.FunctionCache):
    """Numba's disk cache, except that what cannot be read or written is just compiled again."""

    _impl_class = _Checksummed

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            # Without numba's own first step, which imports all that it can compile: a kernel needs none.
            return self._load_overload(sig, target_context)
        except Exception:  # Unpickling a damaged file can raise anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


def kernel(function: Callable[..., None]) -> Any:
    """Compile `function` on its first call, to run without the GIL, and keep the result on disk."""
    # Numba watches only the kernel's own file. A new name makes it notice an edit to a subroutine too.
    function.__qualname__ += f"_{_FINGERPRINT}"
    compiled = njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # There is no writable folder for the cache.
        compiled._cache = _Cache(function)
    return compiled


def subroutine(function: Callable[..., Any], forceinline: bool = False) -> Any:
    """Make `function` callable from kernels, and from nowhere else."""
    options: dict[str, Any] = {**_OPTIONS, "no_cpython_wrapper": True, "forceinline": forceinline}
    return njit(**options)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """A subroutine for an innermost loop, where a call would cost more than its work."""
    return subroutine(function, forceinline=True)


def intrinsic(function: Callable[..., Any]) -> Any:
    """Numba's decorator, without its annotations, which describe the code generator and not the call."""
    return extending.intrinsic(function)
