"""The arithmetic inside a formula, as in `log(dose)` or `I(age^2)`.

A formula may come from a saved fit, so it never reaches Python's `eval`: its tree is walked here, and can
hold only columns, constants, the operators below and the functions in `FUNCTIONS`.
"""

import ast
import json
import operator
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from ...errors import DataError, ModelError
from .tables import matrix

CELLWISE = ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos")
LEARNING = ("center", "scale", "poly", "bs")
"""These take constants from the data that are fitted, and use the same on new rows."""
CATEGORICAL = ("C", "factor")
FUNCTIONS = (*CELLWISE, *LEARNING, *CATEGORICAL, "I", "offset")
MOST_DEGREES = 30

_ARITHMETIC: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
}
_COMPARISONS: dict[type, Any] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_OTHER_NODES = (ast.Name, ast.Load, ast.BinOp, ast.UnaryOp)
_TRUTHS = {"True": "True", "TRUE": "True", "False": "False", "FALSE": "False"}
_PIECES = re.compile(r"""("[^"]*"|'[^']*'|\.?\d[\d.]*(?:[eE][-+]?\d+)?)|`([^`]*)`|([^\W\d][\w.]*)|\^""")


def _tree(text: str) -> ast.expr:
    """Names are set aside while Python reads the rest, since a column may be `yield` or `Sepal.Length`."""
    names: list[str] = []

    def replaced(found: re.Match[str]) -> str:
        constant, quoted, bare = found.groups()
        if constant or bare in _TRUTHS or found[0] == "^":
            return constant or _TRUTHS.get(bare, "**")
        names.append(bare or quoted)
        return f"_{len(names) - 1}"

    tree = ast.parse(_PIECES.sub(replaced, text.strip()), mode="eval").body
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = names[int(node.id[1:])]
        elif isinstance(node, ast.keyword) and node.arg:
            node.arg = names[int(node.arg[1:])]
    return tree


def function_of(node: ast.AST) -> str | None:
    """The function that is called here, if one is."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return node.func.id.removeprefix("np.").removeprefix("as.")
    return None


def _is_allowed(node: ast.AST, is_outermost: bool) -> bool:
    if isinstance(node, ast.Call):
        name, options = function_of(node), [*node.args[1:], *(each.value for each in node.keywords)]
        return (
            name in FUNCTIONS
            and bool(node.args)
            and (is_outermost or name not in ("offset", "poly", "bs", *CATEGORICAL))
            and (name in (*LEARNING, *CATEGORICAL) or not options)
            and all(isinstance(each, ast.Constant) for each in options)
        )
    if isinstance(node, ast.keyword):
        return node.arg in ("degree", "df", "raw", "reference", "center", "scale")
    if isinstance(node, ast.Compare):
        return len(node.ops) == 1
    if isinstance(node, ast.Constant):
        return isinstance(node.value, int | float | str)
    return isinstance(node, (*_OTHER_NODES, *_ARITHMETIC, *_COMPARISONS))


@cache
def checked(text: str) -> ast.expr:
    """The tree of an expression that holds nothing but what is listed above."""
    try:
        tree = _tree(text)
        if all(_is_allowed(node, node is tree) for node in ast.walk(tree)) and columns_in(tree):
            return tree
    except (SyntaxError, ValueError, IndexError, RecursionError):
        pass
    raise ModelError(
        f"A formula cannot hold {text}. It takes columns, numbers, + - * / ^, comparisons, and these "
        f"functions: {', '.join(FUNCTIONS)}. Work out anything else as a column of the table."
    )


def columns_in(tree: ast.expr) -> list[str]:
    """The columns that an expression reads."""
    functions = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in functions]


def options_of(call: Any) -> tuple[list[Any], dict[str, Any]]:
    """The constants that a function is given after its first argument."""
    return [each.value for each in call.args[1:]], {each.arg: each.value.value for each in call.keywords}


def as_floats(values: Any) -> Any:
    """A column of text is refused by its name."""
    return matrix(values)[:, 0].numpy() if isinstance(values, pd.Series) else np.asarray(values, float)


def _learning(call: ast.Call, x: np.ndarray, states: dict[str, str]) -> Any:
    """Formulaic's own transform. Its state is kept as JSON, whose keys are all text."""
    from formulaic.transforms import TRANSFORMS

    name, key, (args, keywords) = function_of(call), ast.unparse(call), options_of(call)
    if any(isinstance(each, str) or each > MOST_DEGREES for each in [*args, *keywords.values()]):
        raise ModelError(f"The options of {key} must be numbers up to {MOST_DEGREES}.")
    state = json.loads(
        states.get(key, "{}"), object_hook=lambda own: {int(k) if k.isdigit() else k: own[k] for k in own}
    )
    found = TRANSFORMS[name](
        x, *args, **keywords, **({"extrapolation": "extend"} if name == "bs" else {}), _state=state
    )
    states.setdefault(key, json.dumps(state, default=np.ndarray.tolist))
    found = getattr(found, "__wrapped__", found)
    found = np.column_stack([*found.values()]) if isinstance(found, dict) else found
    return np.where(np.isnan(x), np.nan, found.T).T


def evaluate(node: Any, column: Callable[[str], pd.Series], states: dict[str, str]) -> Any:
    """A checked tree's value: a column as it is, or floats. What is learnt anew is added to `states`."""
    if isinstance(node, ast.Name):
        return column(node.id)
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Call):
        name, inner = function_of(node) or "", evaluate(node.args[0], column, states)
        if name in LEARNING:
            return _learning(node, as_floats(inner), states)
        return getattr(np, name)(as_floats(inner)) if name in CELLWISE else inner
    if isinstance(node, ast.Compare):
        left, right = (evaluate(each, column, states) for each in (node.left, *node.comparators))
        if isinstance(right, str) and pd.api.types.is_any_real_numeric_dtype(left) and pd.notna(left).any():
            raise DataError(f"{ast.unparse(node)} compares numbers with text. Leave out the quotes.")
        outcome = pd.Series(_COMPARISONS[type(node.ops[0])](left, right)).to_numpy(float, na_value=np.nan)
        return np.where(pd.isna(left) | pd.isna(right), np.nan, outcome)
    operands = [node.operand] if isinstance(node, ast.UnaryOp) else [node.left, node.right]
    return _ARITHMETIC[type(node.op)](*(as_floats(evaluate(each, column, states)) for each in operands))
