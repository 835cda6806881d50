"""Each family's log density and statistics, and conjugate priors as more statistics."""
