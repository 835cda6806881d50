"""The M-step: closed forms from the statistics, and a numerical step for the parameters that have none."""
