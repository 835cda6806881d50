"""Hand-written Bayesian inference for conjugate models, on the same pass as EM."""
