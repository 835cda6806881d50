"""The contract's rows for the models with continuous latents or a mean field."""

from . import groups, factors

LATENT_ROWS = dict(factors.ROWS) | groups.ROWS
