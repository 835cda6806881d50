"""The kinds of `Recogniser`, in the order in which they are tried."""

from ...core import Recogniser
from .affine import AffineRecogniser
from .formula import FormulaRecogniser
from .link import LinkRecogniser
from .lookup import LookupRecogniser

RECOGNISERS: list[type[Recogniser]] = [LookupRecogniser, AffineRecogniser, LinkRecogniser, FormulaRecogniser]
