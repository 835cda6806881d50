"""Mixed membership: each document has Dirichlet shares, by which each of its tokens picks a component.

q is Dirichlet(γ) for each document's shares, times a categorical for each token. The tokens' are always at
their best given γ, and so need not be kept. Blei, Ng and Jordan (2003), Latent Dirichlet allocation.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.distributions import Dirichlet

from ..core import Entry, Factor, Part, Point, Rule, Swept, Variational, sum_by
from ..core.tensors import FLOAT, multinomial, take_rows
from ..core.variational import SETTLED
from ..families.categorical import Categorical
from ..families.multinomial import Multinomial
from .spectral import leading_axes

FEWEST_COMPILED_TOKENS = 20_000
PRIOR = 0
"""The factor of the shares. Its states are the natural parameters α - 1, and last its log normaliser."""


class Source(NamedTuple):
    """The rows of some factors, which have one component each; or with no `latent`, one for each count."""

    latent: str | None
    shape: tuple[int, ...]
    factors: list[int]
    documents: Tensor  # of each row
    has_value: Tensor


class Tokens(NamedTuple):
    """Tokens with one code have the same densities. No `counts` means one of each."""

    documents: Tensor
    codes: Tensor
    counts: Tensor

    def take(self, index: Tensor | slice) -> "Tokens":
        return Tokens(*(x[index] if len(x) else x for x in self))


def _tabled(source: Source, factors: list[Factor]) -> Multinomial | None:
    """The only factor, if its density is a table over what is observed, such as the words."""
    factor = factors[source.factors[0]]
    is_table = (
        isinstance(factor, Multinomial) and len(source.factors) == 1 and factor.value.shape[:2] == (1, 1)
    )
    return factor if is_table and (source.latent is None or isinstance(factor, Categorical)) else None  # type: ignore[return-value]


def _merged(tokens: Tokens) -> Tokens:
    """Runs of one word count once, where that saves enough to pay for the counts."""
    documents, codes, _ = tokens
    is_new = torch.ones(len(codes), dtype=torch.bool)
    is_new[1:] = (documents[1:] != documents[:-1]) | (codes[1:] != codes[:-1])
    if is_new.count_nonzero() > 0.6 * len(codes):
        return tokens
    first = is_new.nonzero()[:, 0]
    return Tokens(documents[first], codes[first], first.diff(append=torch.tensor([len(codes)])).to(FLOAT))


def _tokens(source: Source, factors: list[Factor]) -> Tokens:
    documents, kept, factor = source.documents, source.has_value, _tabled(source, factors)
    none = torch.zeros(0, dtype=FLOAT)
    if factor is None:
        return Tokens(documents[kept], torch.arange(len(kept), dtype=torch.int)[kept], none)
    value = factor.value[0, 0].expand(len(kept), -1)
    if isinstance(factor, Categorical):
        codes = (
            value[:, 0].int()
            if factor.contexts is None
            else factor.contexts[0] * factor.n_categories + value[:, 0]
        )
        documents, codes = (torch.from_numpy(x.int().numpy()[kept.numpy()]) for x in (documents, codes))
        return _merged(Tokens(documents, codes, none))
    row, code = value.nonzero().T
    codes = code if factor.contexts is None else factor.contexts[0, row] * value.shape[1] + code
    return Tokens(documents[row], codes.int(), value[row, code])


def _expected_logs(gamma: Tensor) -> Tensor:
    return gamma.digamma() - gamma.sum(-1, keepdim=True).digamma()


def share_tokens(
    tokens: Tokens, shares: Tensor, table: Tensor, weights: Tensor | None, is_drawn: bool = False
) -> list[Tensor]:
    """The responsibilities summed by document; with `weights`, also by code, and each document's log sum."""
    by_document, by_code = (
        torch.zeros_like(shares),
        torch.zeros_like(table[: None if weights is not None else 0]),
    )
    logs = shares.new_zeros(0 if weights is None else len(shares))
    if len(tokens.codes) >= FEWEST_COMPILED_TOKENS and not is_drawn:
        from ..kernels.tokens import share_tokens as compiled

        arrays = *tokens, shares, table, logs if weights is None else weights, by_document, by_code, logs
        compiled(*(x.detach().contiguous().numpy() for x in arrays))
        return [by_document, by_code, logs]
    documents, codes, counts = tokens
    joint, counts = shares[documents] * table[codes], counts if len(counts) else torch.ones(1, dtype=FLOAT)
    total = joint.sum(1) + 1e-100
    if is_drawn:
        joint = multinomial((joint.T / total)[None], counts if len(tokens.counts) else None)[0].T
    else:
        joint *= (counts / total)[:, None]
    by_document.index_add_(0, documents, joint)
    if weights is not None:
        by_code.index_add_(0, codes, joint * weights[documents, None])
        logs.index_add_(0, documents, counts * total.log())
    return [by_document, by_code, logs]


@dataclass(kw_only=True)
class Admixture(Variational):
    """Its one site is the shares, its units are the documents, and its beliefs are log γ."""

    shape: tuple[int, ...]  # of the site; a beta's lacks the last axis
    sources: list[Source]
    plans: list[tuple[Tokens, list[Tokens]]] = field(default_factory=list)

    algorithm = (
        "by mean field: q is a Dirichlet for each unit's shares and a categorical for each token. That is "
        "not exact: it needs vem or vb, and gives a lower bound"
    )

    @property
    def name(self) -> str:
        return next(iter(self.sites))

    def _gamma(self, beliefs: Tensor) -> Tensor:
        return beliefs.clamp(-200, 40).exp().unflatten(1, (self.units, -1))

    def _tables(self, part: Part, point: Point) -> list[Tensor]:
        """For each source, the log densities [batch, code, component]."""
        found = []
        for source in self.sources:
            factor = _tabled(source, part.factors)
            logs = (
                [factor.natural(point).flatten(2)]
                if factor
                else [part.factors[i].log_density(point) for i in source.factors]
            )
            width = logs[0].shape[2] if factor else len(source.documents)
            found.append(sum(logs[1:], logs[0]).expand(len(point), self.states, width).mT)
        return found

    def _all_tokens(self, part: Part, widths: list[int]) -> Tokens:
        if not self.plans:
            each = [_tokens(source, part.factors) for source in self.sources]
            joined = each[0]
            if len(each) > 1:
                codes = [x.codes + sum(widths[:i]) for i, x in enumerate(each)]
                counts = [x.counts if len(x.counts) else torch.ones(len(x.codes), dtype=FLOAT) for x in each]
                joined = Tokens(*map(torch.cat, ([x.documents for x in each], codes, counts)))
            self.plans.append((joined, each))
        return self.plans[0][0]

    def ascend(self, part: Part, point: Point, rule: Rule, beliefs: Tensor | None, sweeps: int) -> Swept:
        tables, batch = self._tables(part, point), len(point)
        widths = [x.shape[1] for x in tables]
        tokens, logs = self._all_tokens(part, widths), torch.cat(tables, 1)
        # The kernel works with densities, so each code's are scaled to a top of 1; a word's need not be.
        is_scaled = not all(_tabled(source, part.factors) for source in self.sources)
        peaks = logs.amax(2, keepdim=True) if is_scaled else logs.new_zeros(batch, 1, 1)
        table = torch.ones_like(logs) if rule.blind else (logs - peaks).clamp(min=-300).exp()
        prior = part.factors[PRIOR].log_density(point).mT.expand(batch, self.units, -1)
        alpha, potentials = prior[..., :-1] + 1, [*part.labels.values(), *(rule.guesses or {}).values()]
        odds = sum((x.mT for x in potentials), alpha.new_zeros(1, 1, 1)).exp().expand_as(alpha)
        gamma = torch.ones_like(alpha) if beliefs is None or rule.blind else self._gamma(beliefs).clone()
        if rule.mode == "draw":  # the beliefs are then the logs of the shares that were drawn last
            shares = gamma / gamma.sum(2, keepdim=True) * odds
            found = [
                share_tokens(tokens, *x, part.unit_weights, True) for x in zip(shares, table, strict=True)
            ]
            by_document, by_code, bounds = map(torch.stack, zip(*found, strict=True))
            logs = Dirichlet(alpha + by_document, validate_args=False).sample().log()
            return Swept(
                bounds, logs.flatten(1), partial(self._entries, part, point, logs, by_code.split(widths, 1))
            )
        for start in range(0 if rule.blind else batch):
            self._settle(tokens, gamma[start], alpha[start], odds[start], table[start], sweeps - 1)
        expected = _expected_logs(gamma)
        shares, weights = odds if rule.blind else expected.clamp(min=-200).exp() * odds, part.unit_weights
        found = [share_tokens(tokens, shares[i], table[i], weights) for i in range(batch)]
        by_document, by_code, bounds = map(torch.stack, zip(*found, strict=True))
        bounds += (
            ((alpha - gamma) * expected + gamma.lgamma()).sum(2) - gamma.sum(2).lgamma() + prior[..., -1]
        )
        if is_scaled:
            own = peaks[:, tokens.codes, 0] * (tokens.counts if len(tokens.counts) else 1)
            bounds += sum_by(tokens.documents, own, self.units)
        for source in self.sources:
            if (factor := _tabled(source, part.factors)) and factor.log_base.any():
                bounds += sum_by(source.documents, factor.log_base[:1], self.units)
        gamma, sums = alpha + by_document, by_code.split(widths, 1)
        return Swept(
            bounds, gamma.log().flatten(1), lambda: self._entries(part, point, _expected_logs(gamma), sums)
        )

    def _settle(
        self, tokens: Tokens, gamma: Tensor, alpha: Tensor, odds: Tensor, table: Tensor, sweeps: int
    ) -> None:
        """In place. The documents that have settled drop out."""
        moving, shares = torch.arange(self.units), torch.empty_like(gamma)
        for sweep in range(sweeps):
            before = gamma[moving]
            shares[moving] = _expected_logs(before).clamp(min=-200).exp() * odds[moving]
            gamma[moving] = after = (alpha + share_tokens(tokens, shares, table, None)[0])[moving]
            if sweep % 10 == 9:
                moving = moving[((after - before).abs() > SETTLED * after).any(1)]
                tokens = tokens.take(
                    torch.zeros(self.units, dtype=torch.bool).index_fill_(0, moving, True)[tokens.documents]
                )
                if not len(moving):
                    break

    def _entries(self, part: Part, point: Point, log_shares: Tensor, sums: tuple[Tensor, ...]) -> list[Entry]:
        own = torch.nn.functional.pad(log_shares, (0, 1), value=1).mT * part.unit_weights
        prior = part.factors[PRIOR]
        if prior.needs_rows and prior.log_density(point).shape[2] == 1:
            own = own.sum(2, keepdim=True)
        found = {PRIOR: Entry(prior, None, own.sum(2), own if prior.needs_rows else None)}
        for source, x in zip(self.sources, (x.mT for x in sums), strict=True):
            for i, factor in ((i, part.factors[i]) for i in source.factors):
                is_table = _tabled(source, part.factors) is not None
                statistics = (
                    x.unflatten(2, (factor.n_contexts, -1)) if is_table else factor.statistics(point, x)
                )
                found[i] = Entry(factor, statistics, x.sum(2), x if factor.needs_rows else None)
        return [found[i] for i in sorted(found)]

    def marginals(self, beliefs: Tensor) -> dict[str, Tensor]:
        gamma = self._gamma(beliefs)
        return {self.name: (gamma / gamma.sum(2, keepdim=True)).mT}

    def moments(self, beliefs: Tensor) -> tuple[Tensor, Tensor]:
        """The shares' means and standard deviations, in the site's shape."""
        total = (gamma := self._gamma(beliefs)[0]).sum(1, keepdim=True)
        mean, own = gamma / total, slice(None) if gamma.numel() == torch.Size(self.shape).numel() else 1
        return mean[:, own].reshape(self.shape), (mean * (1 - mean) / (total + 1))[:, own].sqrt().reshape(
            self.shape
        )

    def memberships(self, part: Part, point: Point, beliefs: Tensor, latent: str) -> Tensor:
        """The responsibilities of a token's own latent, [*its shape, component]."""
        source = next(x for x in self.sources if x.latent == latent)
        logs = _expected_logs(self._gamma(beliefs)[0])[source.documents]
        logs = sum((part.factors[i].log_density(point)[0].T for i in source.factors), logs)
        return logs.softmax(1).view(*source.shape, -1)

    def relabelled(self, beliefs: Tensor, latent: str, order: Tensor) -> Tensor:
        return beliefs.unflatten(1, (self.units, -1))[..., order].flatten(1)

    def embedding(self, part: Part, latent: str) -> Tensor | None:
        """Each document's words, along the leading axes of correspondence analysis; or its mean token."""
        found = []
        for source, (documents, codes, counts) in zip(self.sources, self.plans[0][1], strict=True):
            if _tabled(source, part.factors) is None:
                factors = [part.factors[i] for i in source.factors]
                x = torch.cat(
                    [take_rows(f.embedding(), codes, 1).transpose(1, 2).flatten(0, 1) for f in factors]
                )
                found.append(
                    (
                        sum_by(documents, x.nan_to_num(), self.units)
                        / documents.bincount(minlength=self.units).clamp(min=1)
                    ).T
                )
                continue
            values = counts.numpy() if len(counts) else torch.ones(len(codes), dtype=torch.float32).numpy()
            table = csr_array(
                (values, (documents.numpy(), codes.numpy())), (self.units, int(codes.max()) + 1)
            )
            table.data /= ((table.sum(0) + len(codes) / table.shape[1]) ** 0.5)[table.indices]
            x = leading_axes(table, self.states)
            found.append(x / x.norm(dim=1, keepdim=True).clamp(min=1e-300))
        return torch.cat(found, 1)

    @property
    def work(self) -> float:
        tokens = len(self.plans[0][0].codes)
        return (
            (10 if tokens >= FEWEST_COMPILED_TOKENS else 50) * (self.states + 2) * (tokens + 10 * self.units)
        )
