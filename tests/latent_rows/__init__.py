"""The contract's rows for the models with continuous latents or a mean field."""

from . import factors, groups

LATENT_ROWS = dict(factors.ROWS) | groups.ROWS
