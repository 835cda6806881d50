"""The commands and their help. Each imports its work when it runs, so that help needs no torch."""

from collections.abc import Callable
from typing import Annotated

import typer

from ..version import __version__
from .messages import guarded
from .options import (
    METHODS,
    AsJson,
    ColumnOptions,
    DataName,
    FileOptions,
    FitOptions,
    Fixed,
    Integrate,
    Method,
    ModelName,
    ModelOptions,
    Report,
    Save,
    option,
    with_groups,
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def command(function: Callable[..., None]) -> Callable[..., None]:
    return app.command()(guarded()(with_groups(function)))


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"emzoo {__version__}")
        raise typer.Exit


@app.callback()
def emzoo(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Fit latent-variable models by exact EM, variational Bayes, or Pyro's MAP, SVI and NUTS.

    Try: emzoo compare gaussian exercise-9.3 -k 2
    """


@command
def fit(
    model: ModelName,
    data: DataName,
    *,
    shape: ModelOptions,
    roles: ColumnOptions,
    method: Method = None,
    fitting: FitOptions,
    as_json: AsJson = False,
    save: Save = None,
    report: Report = None,
    file: FileOptions,
) -> None:
    """Fit one model, and print its estimates."""
    from .jobs import Job, run_fit

    run_fit(Job(model, data, shape, roles, file, fitting, as_json, save, report), method)


@command
def compare(
    model: ModelName,
    data: DataName,
    *,
    shape: ModelOptions,
    roles: ColumnOptions,
    methods: Annotated[
        list[str] | None,
        option(
            "Fitting",
            f"Some of {METHODS}. Default: em, mle, map-em, map, vb, svi, gibbs.",
            "--methods",
            "--method",
            metavar="a,b",
        ),
    ] = None,
    test: Annotated[
        str | None, option("Fitting", "Held-out rows, laid out like DATA.", metavar="FILE")
    ] = None,
    fitting: FitOptions,
    as_json: AsJson = False,
    report: Report = None,
    file: FileOptions,
) -> None:
    """Fit one model by several methods, and print the answers side by side."""
    from .jobs import Job, run_compare

    run_compare(Job(model, data, shape, roles, file, fitting, as_json, report=report), methods or [], test)


@command
def select(
    model: ModelName,
    data: DataName,
    *,
    shape: ModelOptions,
    roles: ColumnOptions,
    by: Annotated[
        str,
        option("Choosing", "bic (the default), aic, sabic, caic, icl, cv, loo or lrt.", metavar="CRITERION"),
    ] = "bic",
    folds: Annotated[int | None, option("Choosing", "For cv. Default: 5.")] = None,
    lrt: Annotated[
        bool,
        option("Choosing", "Also test each candidate against the one before, by the bootstrap.", "--lrt"),
    ] = False,
    replicates: Annotated[
        int | None, option("Choosing", "For lrt: the bootstrap samples. Default: 99.")
    ] = None,
    method: Annotated[
        str | None, option("Fitting", f"{METHODS}. Default: the model's own; for loo, nuts.", metavar="M")
    ] = None,
    fitting: FitOptions,
    as_json: AsJson = False,
    save: Save = None,
    report: Report = None,
    file: FileOptions,
) -> None:
    """Choose the number of components and the covariance type."""
    from .jobs import Job, run_select

    job = Job(model, data, shape, roles, file, fitting, as_json, save, report)
    run_select(job, method, by.lower(), folds, lrt, replicates)


@command
def study(
    model: ModelName,
    data: Annotated[
        str,
        typer.Argument(metavar="[DATA]", help="Its fit is the truth. It gives any covariates and groups."),
    ] = "",
    *,
    shape: ModelOptions,
    roles: ColumnOptions,
    truth: Annotated[str | None, option("Study", "The true values, by site.", metavar="JSON")] = None,
    rows: Annotated[
        int | None, option("Study", "In each replicate. Default: as DATA.", "-n", "--rows")
    ] = None,
    replicates: Annotated[int | None, option("Study", "How many data sets to draw. Default: 100.")] = None,
    level: Annotated[float | None, option("Study", "Of the intervals. Default: 0.95.")] = None,
    methods: Annotated[
        list[str] | None,
        option(
            "Study",
            "Each may name a kind of interval, as em:wald. Default: the model's own, and vb.",
            "--methods",
            "--method",
            metavar="a,b",
        ),
    ] = None,
    fitting: FitOptions,
    as_json: AsJson = False,
    report: Report = None,
    file: FileOptions,
) -> None:
    """Simulate from a known truth, refit by each method, and print the bias, error and coverage."""
    from .jobs import Job
    from .studying import run_study

    job = Job(model, data, shape, roles, file, fitting, as_json, report=report)
    run_study(job, truth, rows, methods or [], replicates=replicates, level=level)


@command
def explain(
    model: ModelName,
    data: DataName,
    *,
    shape: ModelOptions,
    roles: ColumnOptions,
    method: Method = None,
    fixed: Fixed = None,
    integrate: Integrate = None,
    as_json: AsJson = False,
    file: FileOptions,
) -> None:
    """Say what EM reads in a model, and which update each parameter gets."""
    from .jobs import Job, run_explain

    run_explain(
        Job(model, data, shape, roles, file, FitOptions(fixed=fixed, integrate=integrate), as_json), method
    )


@command
def predict(
    saved: Annotated[str, typer.Argument(metavar="FIT", help="A file written by --save, or by Fit.save.")],
    data: DataName,
    *,
    output: Annotated[
        str | None,
        option(
            "Output",
            "A .csv, .tsv, .xlsx or .parquet file. Default: CSV on stdout.",
            "-o",
            "--output",
            metavar="OUT",
        ),
    ] = None,
    model: Annotated[
        str | None, option("Model", "Your own model, if the fit is of one.", metavar="FILE.py:NAME")
    ] = None,
    k: Annotated[
        str | None, option("Model", "The -k that your own model was fitted with.", "-k", metavar="K")
    ] = None,
    settings: Annotated[
        list[str] | None,
        option("Model", "Each --set that your own model was fitted with.", "--set", metavar="NAME=VALUE"),
    ] = None,
    site: Annotated[
        str | None, option("Model", "The latent to predict, among several.", metavar="NAME")
    ] = None,
    roles: ColumnOptions,
    file: FileOptions,
) -> None:
    """Add each row's component and its probabilities, or its scores, to a table."""
    from .predicting import run_predict

    run_predict(saved, data, output, model, ModelOptions(k=k, settings=settings), site, roles, file)


@command
def models(as_json: AsJson = False) -> None:
    """List the zoo."""
    from .listings import list_models

    list_models(as_json)


@command
def datasets(as_json: AsJson = False) -> None:
    """List the bundled data sets. --json adds their sources and licences."""
    from .listings import list_datasets

    list_datasets(as_json)
