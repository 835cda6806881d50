"""The kinds of `Latents`: a mixture, a chain, or any graph by variable elimination."""
