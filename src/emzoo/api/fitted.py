"""`Fit`, which every method returns, and `load`, which returns a saved one."""

import math
from collections.abc import Callable
from os import PathLike
from typing import TYPE_CHECKING, Any

from ..results.forecasts import Forecasting
from .tables import Tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Fit(Tables, Forecasting):
    """A fitted model: its record, what can be asked of it, and here the ways to show and to keep it.

    >>> import emzoo
    >>> from emzoo.models import GaussianMixture
    >>> found = emzoo.fit(GaussianMixture(2), emzoo.datasets.load("exercise-9.3"))
    >>> found.predict([-60.0, 30.0]).tolist(), round(found.bic, 2)
    ([0, 1], 155.67)
    """

    def summary(self) -> str:
        """The estimates, their errors, the criteria and the findings, as text."""
        from ..summary import fit_text

        return fit_text(self)

    def plot(self, *data: Any, kind: str | None = None, **keywords: Any) -> "Figure":
        """A figure that suits the model. See `emzoo.plots` for the kinds."""
        from ..plots import plot_fit

        return plot_fit(self, *data, kind=kind, **keywords)

    def to_arviz(self, *data: Any) -> Any:
        """The posterior, its predictive draws, the data and the pointwise likelihood, for ArviZ."""
        from ..io.arviz_export import to_arviz

        return to_arviz(self, *data)

    def to_html(self, path: str | PathLike[str] | None = None) -> str:
        """One self-contained page, written to `path` if that is given."""
        from ..report import fit_page, write_page

        return write_page(fit_page(self), path)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit, without its data, for `emzoo.load`."""
        from ..io.saving import save

        save(self, path)

    def __repr__(self) -> str:
        name, value = "log likelihood" + " at least" * self.is_bound, self.log_likelihood
        if math.isnan(value):
            name, value = self.objective
        return f"<Fit of {self.name} by {self.method}: {name} {value:.4f}>"

    def __str__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        from ..summary import fit_html

        return fit_html(self)


def load(path: str | PathLike[str], model: Callable[..., Any] | None = None, **settings: Any) -> Fit:
    """Read a saved fit. No code in the file is run, so a model of your own must be passed as `model`.

    `settings` are those of its arguments, by name, that the file could not hold, such as a dataclass.

    >>> load("heights.emzoo").predict(people)  # doctest: +SKIP
    """
    from ..io.saving import read_fit

    return read_fit(Fit, path, model, settings)
