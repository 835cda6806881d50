"""The E-step over a part with continuous latents: integrate them out under each state, then Bayes' rule."""

from ..core import Entry, Point, Rule
from .reference import ReferencePass, Sums


class IntegralPass(ReferencePass):
    """The part's last factor is the integral."""

    def __call__(self, point: Point, rule: Rule) -> Sums:
        part, integral = self.part, self.part.integral
        assert integral is not None
        *factors, _ = part.factors
        logs = [factor.log_density(point) for factor in factors]
        others = (
            part.infer([*logs, 0 * integral.log_base[None]], rule).weights[0].log()
            if integral.is_mean_field
            else 0.0
        )
        found = integral.given_states(point, others, rule.blind)
        posterior = part.infer([*logs, found.log_marginal], rule)
        weights = posterior.weights[0].expand(len(point), -1, -1)
        counts = weights.sum(2)
        entries = [
            Entry(x, x.statistics(point, weights), counts, weights if x.needs_rows else None) for x in factors
        ]
        return Sums(part.total(posterior.log_marginal), entries + integral.entries(point, found, weights))
