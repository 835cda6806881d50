"""The other kinds of `Algorithm`, on the same pass over the rows as EM."""
