"""The hidden Markov model.

    z_1 ~ Categorical(start)        z_t | z_{t-1} ~ Categorical(transitions[z_{t-1}])
    x_t | z_t ~ Normal, Poisson or Categorical, with the parameters of state z_t

With lags, the normal's mean is intercepts[z_t] + (x_{t-1}, x_{t-2}, ...) · ar[z_t]. With covariates, the move
from step t has the logits (0, transition_coefficients[z_t] · w_t).
EM on it is Baum-Welch. Li Hang, Statistical Learning Methods, chapter 10; Rabiner (1989).
"""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..distributions import Columns, HiddenChain
from ..errors import DataError, Message, ModelError
from .base import check_count, rate_prior, sample_each, sample_gamma, sample_simplices, sample_weights, tensor
from .support.chains import Chain
from .support.columns import as_table, column_axes, column_prior, sample_column
from .support.components import normal
from .support.draws import SwitchingAutoregression
from .support.measurements import refuse_categories
from .support.membership import with_reference
from .support.spread import row_weights, spread
from .support.tables import by_name, categories_of, frame

MOST_STATES = 100
IF_YES_NO = Message("Make it 'categorical' in {option:emission=}.")


@dataclass(frozen=True, repr=False)
class HiddenMarkov(Chain):
    """One sequence, a list of them or a long table, from k hidden states. Results per step come end to end.

    >>> HiddenMarkov(2, emission="poisson")
    HiddenMarkov(k=2, emission='poisson')
    """

    name = "hmm"

    _: KW_ONLY
    covariance: str = "full"
    concentration: float = 1.1
    probs_concentration: float = 1.1
    prior_shape: float = 1.1
    prior_rate: float | None = None
    column_variances: Any = None
    """With lags, these scale the prior on `ar`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("k", self.k, MOST_STATES)
        if self.emission != "gaussian" and self.covariance != "full":
            kind = "mixed" if self.kinds else self.emission
            raise ModelError(f"A {kind} emission has no covariance. Leave covariance out.")

    def described(self) -> Iterator[tuple[str, str, Any]]:
        """With a dict of emissions: each column's name, family and prior."""
        return zip(self.kinds, self.kinds.values(), self.priors, strict=True)

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        tables, steps = self.read(data[0])
        found: dict[str, Any] = {"names": (names := self.names_in(tables))}
        if self.takes_labels or self.kinds:
            whole = [frame(each, names, len(self.kinds) or 1) for each in tables]
            lengths = np.array([*map(len, whole)]) if steps is None else steps.lengths
        else:
            refuse_categories(by_name(tables[0], names) if self.emission == "gaussian" else None)
            x, steps = self.values(tables, steps, names)
            lengths = steps.lengths
        weights = None if sample_weight is None else row_weights(sample_weight, len(lengths)).repeat(lengths)
        if self.covariates is not None and steps is not None:
            if not (is_used := self.moving_rows(steps)).any():
                raise DataError(
                    "No sequence has two steps, so the covariates move nothing. Pass longer ones."
                )
            by_row = row_weights(weights, len(is_used))[np.argsort(steps.rows)]
            found["designs"] = [self.unlearnt("covariates", tables[0]).learnt(tables[0], is_used, by_row)]
        if self.emission == "categorical":
            return found | {
                "categories": categories_of(pd.concat([x.iloc[:, 0] for x in whole]), "of symbols")
            }
        if self.kinds:
            table = pd.concat([each.set_axis(names, axis=1) for each in whole])
            weights = weights if weights is None or steps is None else weights[np.argsort(steps.rows)]
            own = (
                column_prior(table[n], n, kind, self.k, weights, IF_YES_NO) for n, kind in self.kinds.items()
            )
            return found | {"priors": [*own]}
        if self.emission == "poisson":
            return found | rate_prior(x[:, None], weights)
        found |= self.learn_components(x, self.k, weights, names)
        return found | self._learn_autoregression(x, steps, weights, names) if self.lags else found

    def _learn_autoregression(self, x: Tensor, steps: Any, weights: Any, names: Any) -> dict[str, Any]:
        """The noise takes its scale from what one autoregression leaves."""
        columns, (now, past) = spread(x, 1, weights), self.with_past(x, steps)
        weights, is_whole = row_weights(weights, len(x))[steps.after(self.lags)], ~now.isnan().any(1).numpy()
        if is_whole.sum() <= past.shape[1] + 1:
            raise DataError.of(
                "Only {n} step(s) have values and a whole past. Use fewer {option:lags}.", n=is_whole.sum()
            )
        terms = np.c_[np.ones(len(past)), past.numpy() - np.tile(columns.mean, self.lags)]
        roots = np.sqrt(weights * is_whole)[:, None]
        line = np.linalg.lstsq(terms * roots, now.nan_to_num().numpy() * roots, rcond=None)[0]
        found = self.learn_components(now - tensor(terms @ line), self.k, weights, names)
        scale = np.asarray(found["prior_scale"]) / found["prior_df"]
        strength = min(0.01, ((scale.diagonal() if scale.ndim == 2 else scale) / columns.variance).min())
        return found | {
            "prior_mean": columns.mean,
            "prior_strength": strength,
            "column_variances": columns.variance,
        }

    def decode(self, drawn: dict[str, Tensor], *tensors: Tensor) -> Any:
        if self.kinds:
            return as_table(self.described(), drawn["x"].T)
        x = drawn["x"].numpy()
        return pd.Index(self.categories)[x].to_numpy() if self.emission == "categorical" else x

    def derived(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return super().derived({"means": values["intercepts"]} | values if self.lags else values)

    def axes(self) -> dict[str, dict[str, Any]]:
        found: dict[str, Any] = {"transitions": {"component": None, "next_component": None}}
        if self.covariates is not None:
            moves = {"contrast": tuple(f"to {j} vs 0" for j in range(1, self.k))}
            found["transition_coefficients"] = {
                "component": None,
                **moves,
                "term": self.design("covariates").terms,
            }
        if self.emission == "gaussian":
            found |= super().axes()
        if self.lags:
            columns = found["means"]["column"]
            past = tuple(f"{name} lag {lag + 1}" for lag in range(self.lags) for name in columns)
            found |= {
                "intercepts": found["means"],
                "ar": {"component": None, "past": past, "column": columns},
            }
        if self.emission == "categorical":
            found["probs"] = {"component": None, "symbol": self.categories}
        return found | column_axes(self.described()) if self.kinds else found

    def _sample_emission(self, x: Tensor) -> Any:
        if self.kinds:
            columns = [sample_column(*each, self.k, self.probs_concentration) for each in self.described()]
            return Columns([given_state(slice(None)) for given_state in columns])
        if self.emission == "gaussian":
            return normal(*self.sample_components(self.k, x.shape[1]))
        if self.emission == "poisson":
            return dist.Poisson(sample_gamma("rates", self.prior_shape, self.prior_rate, self.k))
        probs = sample_simplices("probs", self.probs_concentration, self.k, len(self.categories))
        return dist.Categorical(probs)

    def _sample_autoregression(self, d: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The intercepts (k, d), `ar` (k, lags × d, d) and the covariances; and a past at the data's mean."""
        covariances, mean = self.sample_covariances(self.k, d), tensor(self.prior_mean).expand(d)
        spreads, variances = (
            covariances / tensor(self.prior_strength),
            tensor(self.column_variances).repeat(self.lags),
        )
        by_past = (spreads[:, None].movedim(1, -1) / variances).movedim(-1, 1)
        ar = sample_each(
            "ar", normal(mean.new_zeros(self.k, len(variances), d), by_past), self.k, len(variances)
        )
        past = mean.repeat(self.lags)
        return sample_each("intercepts", normal(mean - past @ ar, spreads), self.k), ar, covariances, past

    def program(
        self, x: Tensor, lengths: Tensor, past: Tensor | None = None, w: Tensor | None = None
    ) -> None:
        start, by_step = sample_weights(self.k, self.concentration, "start"), w is not None and self.k > 1
        if by_step:
            coefficients = self.sample_logits("transition_coefficients", self.k, self.k - 1)
            transitions = with_reference(torch.einsum("tp,ijp->tij", w, coefficients)).softmax(-1)
        else:
            transitions = sample_simplices("transitions", self.concentration, self.k, self.k)

        def chain(emission: Any) -> Any:
            return HiddenChain(start, transitions, emission, lengths, by_step=by_step)

        if not self.lags:
            pyro.sample("x", chain(self._sample_emission(x)), obs=x)
            return
        intercepts, ar, covariances, before = self._sample_autoregression(x.shape[1])
        if past is None:  # it is yet to be drawn
            states = chain(dist.Categorical(torch.eye(self.k)))
            pyro.sample(
                "x", SwitchingAutoregression(states, normal(intercepts, covariances), ar, before), obs=x
            )
        else:
            means = intercepts + torch.einsum("tp,kpd->tkd", past, ar)
            pyro.sample("x", chain(normal(means, covariances[None])), obs=x)
