"""Reading for mean field: each use of a latent gets an axis of its own, and a map from rows to its cells."""
