"""Whole jobs beside their peers, as ratios within one run; then jobs that have no peer.

Usage: jobs.py [--cpu] [name ...]
"""

import logging
import tempfile
import warnings
from pathlib import Path

import costs
import races
import samples
from races import CONVERGED, TEN_STARTS, Race
from samples import blobs, specimens
from timing import chosen, duration, heading, on_threads, row, timed

TURNS, LONG = 4, 6
"""A race that takes under so many seconds is run so many more times."""

# fmt: off
RACES = {
    "one-start": ("one start, 342 × 4, k = 3", "scikit-learn, tol 1e-8",
                  lambda _: races.gaussian(specimens(), 3, starts=1, **CONVERGED)),
    "first-start": ("the same, for a model not fitted before", "the same",
                    lambda _: races.anew(races.gaussian(specimens(), 3, starts=1, **CONVERGED))),
    "easy-start": ("one start, 342 × 4, k = 3, groups well apart", "the same",
                   lambda _: races.gaussian(blobs(342, 4, 3, apart=20)[0], 3, starts=1, **CONVERGED)),
    "default": ("default fit, 342 × 4, k = 3", "scikit-learn, 10 starts, tol 1e-8",
                lambda _: races.gaussian(specimens(), 3, **TEN_STARTS)),
    "select": ("`select`, 15 candidates, the same", "the same, in a loop",
               lambda _: races.selection(specimens())),
    "first-select": ("the same, for models not fitted before", "the same",
                     lambda _: races.anew(races.selection(specimens()))),
    "vb": ("`vb`, 342 × 4, k = 3", "`BayesianGaussianMixture`, 10 starts",
           lambda _: races.variational(specimens(), 3)),
    "returns": ("chain of 2,500 daily returns, 2 states", "hmmlearn, 10 starts, tol 1e-6",
                lambda _: races.chain(samples.returns(2500), 2)),
    "one-row": ("`predict_proba`, one row, 300 times", "scikit-learn",
                lambda _: races.probabilities(specimens(), 3, rows=1, calls=300)),
    "many-rows": ("`predict_proba`, 1,000,000 × 10, k = 10", "scikit-learn",
                  lambda _: races.probabilities(blobs(1_000_000, 10, 10)[0], 10, rows=1_000_000)),
    "viterbi": ("Viterbi, 1,000,000 steps, 4 states", "hmmlearn",
                lambda _: races.viterbi(1_000_000, 4)),
    "long": ("500,000 × 10, k = 10", "scikit-learn",
             lambda _: races.gaussian(blobs(500_000, 10, 10)[0], 10)),
    "wide": ("50,000 × 50, k = 16, full, groups well apart", "scikit-learn",
             lambda _: races.gaussian(blobs(50_000, 50, 16, apart=20)[0], 16)),
    "diag": ("20,000 × 39, k = 64, diag", "scikit-learn",
             lambda _: races.gaussian(samples.frames(20_000, 39), 64, "diag")),
    "many-groups": ("the same, with 64 groups well apart", "scikit-learn",
                    lambda _: races.gaussian(blobs(20_000, 39, 64, apart=12)[0], 64, "diag")),
    "csv": ("`emzoo fit` on a CSV of 300,000 × 5, whole process", "a pandas and scikit-learn script",
            lambda folder: races.command_line(races.csv_file(folder, 300_000))),
    "mixed": ("`MixedModel`, 2,000 groups of 20, random slopes", "statsmodels",
              lambda _: races.mixed(samples.groups(2000))),
    "factors": ("`FactorAnalysis`, 200,000 × 50, 5 factors", "scikit-learn",
                lambda _: races.factors(samples.factors(200_000), 5)),
    "level": ("`LocalLevel`, 200,000 steps", "statsmodels",
              lambda _: races.level(samples.level(200_000))),
    "topics": ("`TopicModel`, 5,000 documents, 10 topics", "scikit-learn, 20 batch iterations",
               lambda _: races.topics(samples.corpus(5000)[0], 10)),
    "zeros": ("zero-inflated regression, 200,000 rows", "statsmodels",
              lambda _: races.zero_inflated(samples.visits(200_000))),
    "election": ("`election-party`, 3 classes with a covariate", "StepMix, 10 starts",
                 lambda _: races.election(3)),
}
COSTS = {
    "bootstrap": ("bootstrap test of 2 against 3 components on `faithful`, 99 replicates",
                  lambda _: costs.bootstrap_test()),
    "quiet": ("default fit, 342 × 4, k = 3, mean of ten", lambda _: costs.small_fit(0)),
    "busy": ("the same, beside a busy process", lambda _: costs.small_fit(1)),
    "svi": ("`svi` on the 15 rows of `exercise-9.3`", lambda _: costs.svi()),
    "summary": ("`summary()`, 1,800 × 64, k = 10, diag", lambda _: costs.wide_summary()),
    "exam": ("`ItemResponse` and its summary, 2,000 people, 40 items", lambda _: costs.exam(2000, 40)),
    "predict": ("`emzoo predict` on a CSV of 1,000,000 × 5, whole process", costs.predict_command),
    "array": ("default fit, 4,000,000 × 10, k = 10", lambda folder: costs.long_fit(folder, None)),
    "map": ("the same, from a memory map", lambda folder: costs.long_fit(folder, "r")),
    "predictive": ("`predictive_log_prob` of a `vb` fit, 20,000 rows",
                   lambda _: costs.predictive_density(20_000)),
    "predictors": ("`RegressionMixture(2)`, 5,000 rows, 200 predictors",
                   lambda _: costs.regression(5000, 200, 2)),
    "most-predictors": ("the same with 999, which is the limit, for 3 iterations",
                        lambda _: costs.regression(5000, 999, 2, max_iter=3)),
    "first": ("extra time of a process's first large fit", lambda folder: costs.first_fit(folder, 2)),
    "very-first": ("the same, with no compiled code on disk", lambda folder: costs.first_fit(folder, 1)),
}
# fmt: on


def run_race(race: Race) -> list[str]:
    """The shortest time of each side. They take turns, so that a slow spell of the machine falls on both."""
    (ours, found), (theirs, other) = timed(race.ours, 1), timed(race.theirs, 1)
    for _ in range(TURNS if ours + theirs < LONG else 1):
        ours, theirs = (
            min(best, timed(work, max(1, min(5, int(1 / best))))[0])
            for best, work in ((ours, race.ours), (theirs, race.theirs))
        )
    heights = race.our_height(found), race.their_height(other)
    return [duration(ours), duration(theirs), f"{theirs / ours:.3g}", *(f"{x:,.2f}" for x in heights)]


def main() -> None:
    names = chosen(RACES | COSTS)
    if asked := [RACES[name] for name in names if name in RACES]:
        heading("job", "peer", "emzoo", "the peer", "faster by", "our log likelihood", "theirs")
    for job, peer, prepare in asked:
        with tempfile.TemporaryDirectory() as folder:
            row(job, peer, *run_race(prepare(Path(folder))))
    if asked := [COSTS[name] for name in names if name in COSTS]:
        heading("job", "time", "memory")
    for job, measure in asked:
        with tempfile.TemporaryDirectory() as folder:
            seconds, *megabytes = measure(Path(folder))
        row(job, duration(seconds), "".join(f"{x:,.0f} MB" for x in megabytes))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    with on_threads():
        main()
