"""`gibbs`: draws from the posterior. `sweep.py` is the textbook sampler, and the rest helps it to mix."""
