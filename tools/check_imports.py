"""Check that models/ and inference/ share nothing of emzoo but the leaf modules.

A zoo model then has no private road to an engine: whatever serves it serves a user's model too.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

LEAVES = ("emzoo.distributions", "emzoo.errors")
FOLDERS = {"src/emzoo": "emzoo", "models": "emzoo.models", "inference": "emzoo.inference"}
MAY_IMPORT = {
    "emzoo.models": ("emzoo.models", *LEAVES),
    "emzoo.inference": ("emzoo.inference", *LEAVES),
    **{leaf: (leaf,) for leaf in LEAVES},
}
# In a checkout, the two top-level folders can also be imported under their bare names.
OUR_NAMES = ("emzoo", "models", "inference")


def violations(root: Path) -> list[str]:
    """One line for each import under `root` that breaks the rule.

    >>> violations(Path("."))
    []
    """
    found = []
    for path, module in _modules(root):
        part = ".".join(module[:2])
        if part not in MAY_IMPORT:
            continue
        for line, name in _imports(path, package=module[:-1]):
            if _is_within(name, OUR_NAMES) and not _is_within(name, MAY_IMPORT[part]):
                found.append(f"{path.relative_to(root).as_posix()}:{line}: {part} may not import {name}")
    return found


def _modules(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each source file, with the parts of its name once installed."""
    for folder, package in FOLDERS.items():
        for path in sorted((root / folder).rglob("*.py")):
            yield path, [*package.split("."), *path.relative_to(root / folder).with_suffix("").parts]


def _imports(path: Path, package: list[str]) -> Iterator[tuple[int, str]]:
    """The line and absolute name of everything a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_bytes(), filename=path)):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: max(1, len(package) + 1 - node.level)] if node.level else []
            origin = [*base, node.module] if node.module else base
            yield from ((node.lineno, ".".join([*origin, alias.name])) for alias in node.names)


def _is_within(name: str, packages: tuple[str, ...]) -> bool:
    return any(name == package or name.startswith(f"{package}.") for package in packages)


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(__file__).resolve().parents[1])) or 0)
