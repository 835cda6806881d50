"""`study`: the truth is given, or else it is the model's fit to the data."""

import dataclasses
from typing import Any

from ..api.fitting import fit
from ..api.study import study
from ..errors import ModelError
from ..files import check_output
from .choosing import find_models, own_file
from .jobs import Job, site_values
from .messages import engine, print_json, say
from .options import listed

OF_THE_DATA = ("sample_weight", "weight_type", "labels", "missing", "device")
"""The options that serve only the fit to DATA."""


def _truth_from_data(job: Job, truth: Any, rows: int | None) -> tuple[Any, Any, Any, dict[str, Any]]:
    """The model, the truth, what to simulate on, and the options of the refits."""
    (model,), options = job.prepare()
    own = {name: x for name, x in options.items() if name not in OF_THE_DATA}
    if truth is not None and rows is not None:
        raise ModelError("With --truth, DATA gives the rows to simulate on. Leave out -n, or leave out DATA.")
    if truth is None:
        kept = {name: options.get(name) for name in (*OF_THE_DATA, "fixed", "integrate", "init", "seed")}
        truth = job.call(fit, model, *job.rows.data, **kept)
        say(f"The truth is the fit to {job.data} by {truth.method}.")
        for finding in truth.findings:
            say(f"Warning: {finding}")
        rows = rows or (None if job.fitting.weights is None else round(truth.n_rows))
    return model, truth, tuple(job.rows.data) if rows is None else rows, own


def _truth_alone(job: Job, truth: Any, rows: int | None) -> tuple[Any, Any, Any, dict[str, Any]]:
    if truth is None or rows is None:
        raise ModelError("Give DATA, whose fit is then the truth; or give both --truth and -n.")
    options = dataclasses.asdict(job.fitting)
    for name in ("weights", "weight_type", "labels", "device", "standard_errors"):
        if options.pop(name):
            raise ModelError(f"--{name.replace('_', '-')} applies only with DATA.")
    if job.report is not None:
        check_output(job.report, [*filter(None, [own_file(job.model)])])
    options |= {name: site_values(options[name], name) for name in ("init", "fixed")}
    options["integrate"] = options["integrate"] and listed(options["integrate"])
    return find_models(job.model, job.shape, False, job.roles.trials)[0], truth, rows, options


def run_study(job: Job, truth: str | None, rows: int | None, methods: list[str], **settings: Any) -> None:
    """A method may name a kind of interval, as `em:wald`."""
    find = _truth_from_data if job.data else _truth_alone
    model, known, n, options = find(job, site_values(truth, "truth"), rows)
    by: dict[str, list[str | None]] = {}
    for method, _, kind in (each.partition(":") for each in listed(",".join(methods))):
        by.setdefault(method, []).append(kind or None)
    given = {name: x for name, x in (options | settings).items() if x is not None}
    with engine(None, own_file(job.model)):
        found = study(model, known, n, list(by) or None, by=by, **given)
    if job.report is not None:
        found.to_html(job.report)
        say(f"Wrote the report to {job.report}.")
    if job.as_json:
        tables = {
            name: getattr(found, name).reset_index().to_dict("records") for name in ("table", "parameters")
        }
        print_json(tables | {"notes": found.notes})
    else:
        print(found.summary())
