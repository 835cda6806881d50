"""Whether to use the compiled kernels. Asking does not load the compiler."""

import os


def is_compiled(is_large: bool) -> bool:
    """Small problems never wait for the compiler. EMZOO_COMPILED=always or never overrides the choice."""
    choice = os.environ.get("EMZOO_COMPILED", "auto")
    if choice == "never" or (choice != "always" and not is_large):
        return False
    import numba

    # Some kernels are made of intrinsics, which Python cannot run.
    return not numba.config.DISABLE_JIT  # type: ignore[attr-defined]
