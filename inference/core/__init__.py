"""The engine's seven interfaces, and the records that pass between them.

Tensors have their axes in one order:

    batch      the starts that run side by side
    state      the joint values of the latents
    position   the cells within a row: columns, raters, members of a group
    row
"""

from .algorithm import Algorithm
from .argument import Argument
from .coordinates import Coordinates
from .expected import Entry, Expected, Rule
from .factor import Degeneracy, Factor, Yardstick
from .features import EQUALS, PRESENT, PRODUCT, VALUE, FeatureMap, Features
from .integral import Conditional, Expectations, Integral, Integrator, sum_by
from .latents import (
    Index,
    Latent,
    Latents,
    Mode,
    Posterior,
    Potentials,
    Totals,
    check_probabilities,
    normalise,
)
from .part import ALL_BUT_IMPOSSIBLE, Part
from .point import Point, Request, Uncertainty
from .recogniser import Match, Question, Recogniser
from .rows import Answer, Labels, Partition, Rows, count_rows, slice_rows
from .space import LINKS, PLAIN, Link, Site, Space, Values, domain_of, only_link
from .update import Update
from .variational import Swept, Variational
