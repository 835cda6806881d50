"""The contract's rows for the models with continuous latents or a mean field."""

from . import factors, groups, mean_field

LATENT_ROWS = dict(factors.ROWS) | groups.ROWS | mean_field.ROWS
