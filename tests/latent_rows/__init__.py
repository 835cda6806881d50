"""The contract's rows for the models with continuous latents or a mean field. Each module lists its `ROWS`."""

from .row import LatentRow

LATENT_ROWS: dict[str, LatentRow] = {}
