"""Read a formula in R's style, such as `log(y) ~ dose * site + offset(log(area))`.

Formulaic expands its operators, but sees each factor only as a placeholder, `_0`, `_1` and so on. So it has
no Python to evaluate: that is left to `expressions`.
"""

import ast
from dataclasses import dataclass
from functools import cache
from typing import Any

from ...errors import Message, ModelError, option_named
from .expressions import checked, columns_in, function_of

EXAMPLES = {"formula": "y ~ x + site", "random": "~ 1 + time", "covariates": "~ age + region"}
IF_BARS = Message(
    " Random effects are given apart, as {option:group='subject'} and {option:random='~ 1 + time'}."
)


@dataclass(frozen=True)
class Formula:
    """The factors by their text, and the terms that formulaic made of their placeholders."""

    factors: dict[str, ast.expr]
    response: str | None
    terms: Any
    offsets: tuple[str, ...]
    has_dot: bool

    def factor_at(self, placeholder: Any) -> str:
        """The text of the factor that `_3` stands for."""
        return [*self.factors][int(str(placeholder)[1:])]

    @property
    def predictors(self) -> dict[str, str]:
        """By placeholder, the factors that the terms are made of."""
        used = (each.expr for term in self.terms for each in term.factors if each.expr.startswith("_"))
        return {name: self.factor_at(name) for name in used}

    @property
    def response_columns(self) -> list[str]:
        """Those on the left of ~."""
        return columns_in(self.factors[self.response]) if self.response else []

    @property
    def columns(self) -> list[str]:
        """Those that it reads, the response's first."""
        used = [*filter(None, [self.response]), *self.predictors.values(), *self.offsets]
        return list(dict.fromkeys(name for factor in used for name in columns_in(self.factors[factor])))


def _with_placeholders(text: str, others: tuple[str, ...], factors: dict[str, ast.expr]) -> list[str]:
    from formulaic.parser.algos.tokenize import tokenize

    def placeholder(factor: str, is_column: bool = True) -> str:
        factors.setdefault(factor, ast.Name(factor) if is_column else checked(factor))
        return f"_{[*factors].index(factor)}"

    pieces = []
    for token in tokenize(text):
        kind, word = token.kind.value if token.kind else "", token.token
        if word == "." and not text[token.source_start or 0 :].startswith("`"):
            pieces += ["(", *" + ".join(map(placeholder, others)).split(), ")"] if others else ["1", "."]
        elif kind in ("name", "python"):
            pieces.append(placeholder(word, kind == "name"))
        elif (kind == "value" and word.isdecimal()) or kind == "context" or set(word) <= set("~+-*/:^"):
            pieces.append(word)
        else:
            raise ValueError(f"it cannot hold {word}")
    return pieces


def _check_size(pieces: list[str]) -> None:
    """Each cross may double the terms, and formulaic would write them all out."""
    powers = [
        int(x)
        for before, x in zip(pieces, pieces[1:], strict=False)
        if before in ("^", "**") and x.isdecimal()
    ]
    if max(powers, default=0) > 4 or pieces.count("*") > 40:
        raise ValueError("it has too many interactions")


@cache
def read(text: str, setting: str = "formula", others: tuple[str, ...] = ()) -> Formula:
    """`setting` says what it is: only "formula" has a response. `others` are the columns that `.` means."""
    from formulaic import SimpleFormula
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser

    factors: dict[str, ast.expr] = {}
    try:
        pieces = _with_placeholders(text, others, factors)
        _check_size(pieces)
        left, _, right = " ".join(x for x in pieces if x != ".").rpartition("~")
        if len(left.split()) != (setting == "formula") or not (left or "_").startswith("_"):
            raise ValueError(f"it needs {'one response' if setting == 'formula' else 'nothing'} before ~")
        if not right.strip():
            raise ValueError("it has no terms")
        terms = [*DefaultFormulaParser().get_terms(right).root]
        if any(x.expr.isdecimal() and str(term) != "1" for term in terms for x in term.factors):
            raise ValueError("arithmetic must be inside I()")
    except ModelError:
        raise
    except (FormulaicError, ValueError, RecursionError) as error:
        raise ModelError.of(
            "{setting} is {text!r}, but {why}. Write it as {example!r}.{bars}",
            setting=option_named(setting),
            text=text,
            why=str(error) if type(error) is ValueError else "it is not a formula",
            example=EXAMPLES[setting],
            bars=IF_BARS if "|" in text else "",
        ) from None
    offsets = {f"_{i}": factor for i, (factor, x) in enumerate(factors.items()) if function_of(x) == "offset"}
    terms = [term for term in terms if str(term) not in (*offsets, left.strip())]
    if any(x.expr in offsets for term in terms for x in term.factors) or (offsets and setting != "formula"):
        raise ModelError(f"In {text!r}, offset() must be a term of its own, in the response's formula.")
    response = [*factors][int(left[1:])] if left else None
    return Formula(factors, response, SimpleFormula(terms), tuple(offsets.values()), "." in pieces)
