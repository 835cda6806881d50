"""What is left: an argument that the program must compute. It is worth having if the statistics survive."""

import torch

from ...arguments.formula import Formula, RowFormula
from ...core import Link, Match, Question, Space, Values


class FormulaRecogniser:
    """They do if it is the same for every row. A mean by row still leaves its covariance a closed form."""

    def __init__(self, space: Space, points: list[Values], allowed: dict[str, list[Link]]) -> None:
        self.has_free = bool(space.free.any())

    def __call__(self, question: Question) -> Match | None:
        _, positions, rows = question.first.shape[:3]
        if question.argument == "value" or not self.has_free or question.first.shape != question.second.shape:
            return None
        if rows == 1:
            return Match(Formula(question.site, question.argument, torch.arange(positions)[None, :, None]))
        return Match(RowFormula(question.site)) if question.argument == "mean" else None
