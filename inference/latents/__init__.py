"""Summing the discrete latents out: as a mixture, along a chain, or by variable elimination."""
