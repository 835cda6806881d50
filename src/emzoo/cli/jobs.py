"""`fit`, `compare`, `select` and `explain`: from the command's options to the library's call, and back."""

import dataclasses
import json
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..api.fitted import Fit
from ..api.fitting import fit
from ..display.estimates import WORK, is_quick, spreads_of
from ..errors import DataError, ModelError
from ..files import check_output
from ..files.table import tidy
from ..models import DirichletProcessMixture, LatentClass
from .choosing import find_models, own_file
from .messages import engine, print_json, say
from .options import Codes, ColumnOptions, FileOptions, FitOptions, ModelOptions, listed, missing_codes
from .row_values import labels_of, weights_of
from .tables import Rows, is_bundled, take_rows
from .terms import reworded


@dataclass
class Job:
    """What the commands that fit have in common."""

    model: str
    data: str
    shape: ModelOptions
    roles: ColumnOptions
    file: FileOptions
    fitting: FitOptions
    as_json: bool
    save: str | None = None
    report: str | None = None

    def prepare(self, several: bool = False, test: str | None = None) -> tuple[list[Any], dict[str, Any]]:
        """Check the outputs and read the inputs. Returns the models, and the options for the library."""
        inputs = [x for x in (self.data, test, own_file(self.model)) if x and not is_bundled(x)]
        outputs = [check_output(path, inputs) for path in (self.save, self.report) if path is not None]
        if len(set(outputs)) < len(outputs):
            raise DataError("--save and --report name the same file. Give each its own.")
        options = dataclasses.asdict(self.fitting)
        options |= {name: site_values(options[name], name) for name in ("init", "fixed")}
        weights, labels = options.pop("weights"), options.pop("labels")
        del options["standard_errors"]
        if options["integrate"] is not None:
            options["integrate"] = listed(options["integrate"])
        if weights is None and options["weight_type"] is not None:
            raise ModelError("--weight-type applies only with --weights.")
        models = find_models(self.model, self.shape, several, self.roles.trials)
        self.rows = rows = take_rows(
            models[0], self.data, self.file, self.roles, {"weights": weights, "labels": labels}
        )
        self.label_names: list[Any] = []
        options["missing"] = _codes_of_used_columns(self.roles.missing, rows)
        if weights is not None:
            options["sample_weight"] = weights_of(rows, weights)
        if labels is not None:
            options["labels"], self.label_names = labels_of(rows, labels, models[0])
        if isinstance(models[0], LatentClass):
            models = _with_types_matched(models, rows)
        return models, options

    def call(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Call the library, with its errors put in the terms of the command line."""
        with engine(self.rows.numbers, own_file(self.model)):
            return function(*args, **{name: x for name, x in options.items() if x is not None})

    def finish(
        self, result: Any, fits: Mapping[str, Fit], page: str, record: Callable[[], dict[str, Any]]
    ) -> None:
        """Write the outputs and print the result. Each key of `fits` goes before that fit's findings.

        `page` names the function of `emzoo.report`, which is slow to import.
        """
        roles = {name: getattr(self.roles, name) for name in ("sequence", "trials")}
        for prefix, each in fits.items():
            each.remembered["layout"] = roles | {"labels": self.label_names}
            each.findings = [
                dataclasses.replace(x, message=reworded(x.message, self.rows.numbers)) for x in each.findings
            ]
            # One terminal would show them twice, since the tables list them too.
            if self.as_json or not (sys.stdout.isatty() and sys.stderr.isatty()):
                for finding in each.findings:
                    say(f"Warning: {prefix}{finding}")
        points = [each for each in fits.values() if each.draws is None and each.method != "hard-em"]
        if self.fitting.standard_errors:
            for each in points or fits.values():
                self.call(each.standard_errors)
        elif not all(is_quick(each, "standard_errors", WORK / len(fits)) for each in points):
            say("Standard errors take long on these data. --standard-errors computes them.")
        if self.save is not None:
            (best,) = fits.values()
            self.call(best.save, self.save)
            say(f"Saved the fit to {self.save}.")
        if self.report is not None:
            from .. import report

            left_out = [f"Column {name!r} was left out: {why}." for name, why in self.rows.left_out.items()]
            notes = [*self.rows.choice.notes, *left_out]
            html = self.call(getattr(report, page), result, notes, Path(self.data).name)
            report.write_page(html, self.report)
            say(f"Wrote the report to {self.report}.")
        if self.as_json:
            print_json(self.call(record) | self.account)
        else:
            print(self.call(result.summary))

    @property
    def account(self) -> dict[str, Any]:
        rows = self.rows
        return {"columns": list(rows.frame), "left_out": rows.left_out, "data_notes": rows.choice.notes}


def site_values(text: str | None, name: str) -> dict[str, np.ndarray] | None:
    try:
        return None if text is None else {site: np.array(x, float) for site, x in json.loads(text).items()}
    except (AttributeError, TypeError, ValueError):
        raise ModelError(
            f"""--{name} must be a JSON object of numbers by site, as '{{"weights": [0.5, 0.5]}}'."""
        ) from None


def _spelt_as_used(name: str, rows: Rows) -> str:
    """An option names a column in any letter case."""
    spellings = {each.casefold(): each for each in rows.frame} | {each: each for each in rows.frame}
    return spellings.get(name, spellings.get(tidy(name).casefold(), name))


def _codes_of_used_columns(given: list[str] | None, rows: Rows) -> Codes | None:
    """The cells are blank by now, but the fit keeps the codes for the rows that it will predict."""
    codes: Codes = {}
    for name, own in missing_codes(given).items():
        if name is None or (name := _spelt_as_used(name, rows)) in rows.frame:
            codes[name] = [*codes.get(name, ()), *own]
    return (codes or {None: []}) if given else None


def _with_types_matched(models: list[Any], rows: Rows) -> list[Any]:
    types = {_spelt_as_used(name, rows): kind for name, kind in models[0].columns or ()}
    for name in types.keys() - set(rows.frame):
        raise DataError(f"--types names {name!r}, but the columns used are: {', '.join(rows.frame)}.")
    return [dataclasses.replace(model, columns=types or None) for model in models]


def fit_record(found: Fit) -> dict[str, Any]:
    """A fit as plain data, for JSON."""
    numbers = (
        "log_likelihood",
        "n_params",
        "aic",
        "bic",
        "converged",
        "n_iter",
        "seconds",
        "elbo",
        "log_evidence",
    )
    errors, goodness, coefficients = spreads_of(found)[0] or None, None, None
    with suppress(ModelError):
        goodness = found.goodness() if is_quick(found, "goodness", WORK) else None
    with suppress(ModelError):
        coefficients = found.coefficients().to_dict("records") if errors else None
    return {
        "model": found.name,
        "method": found.method,
        "n_rows": int(found.n_rows) if float(found.n_rows).is_integer() else found.n_rows,
        **{name: getattr(found, name) for name in numbers},
        "params": found.params,
        "standard_errors": errors,
        "goodness": goodness,
        "coefficients": coefficients,
        "diagnostics": found.diagnostics,
        "findings": [dataclasses.asdict(finding) for finding in found.findings],
    }


def run_fit(job: Job, method: str | None) -> None:
    (model,), options = job.prepare()
    found = job.call(fit, model, *job.rows.data, method=method, **options)
    if isinstance(model, DirichletProcessMixture) and found.method == "em":
        say("em ignores the prior, so it uses every component. With --method vb the unneeded ones fade out.")
    job.finish(found, {"": found}, "fit_page", lambda: fit_record(found))


def run_compare(job: Job, methods: list[str], test: str | None) -> None:
    from ..api.comparison import compare  # each command waits only for its own imports

    (model,), options = job.prepare(test=test)
    if options.pop("device") not in (None, "cpu"):
        raise ModelError("compare runs on the CPU, as Pyro's methods do here. Leave --device out.")
    if test is not None:
        options["test"] = take_rows(model, test, job.file, job.roles, expected=list(job.rows.frame)).data
        if job.fitting.weights is not None:
            say("Each test row counts once: --weights applies to DATA alone.")
    found = job.call(compare, model, *job.rows.data, methods=listed(",".join(methods)) or None, **options)
    job.finish(
        found,
        {f"{method}: ": each for method, each in found.fits.items()},
        "comparison_page",
        lambda: {
            "table": found.table.reset_index().to_dict("records"),
            "fits": {method: fit_record(each) for method, each in found.fits.items()},
            "notes": found.notes,
        },
    )


def run_select(
    job: Job, method: str | None, by: str, folds: int | None, lrt: bool, replicates: int | None
) -> None:
    from ..api.selection import select

    extras: dict[str, int] = {}
    for name, value, criterion in (("folds", folds, "cv"), ("replicates", replicates, "lrt")):
        if value is not None and criterion not in (by, "lrt" * lrt):
            raise ModelError(
                f"--{name} applies only with --by {criterion}{' or --lrt' * (criterion == 'lrt')}."
            )
        if value is not None:
            extras[name] = value
    models, options = job.prepare(several=True)
    found = job.call(select, models, *job.rows.data, by=by, lrt=lrt, method=method, **extras, **options)
    for i, error in found.errors.items():
        found.table.loc[i, "reason"] = reworded(error.message, job.rows.numbers)
    job.finish(
        found,
        {"": found.best},
        "selection_page",
        lambda: {"by": by, "best": fit_record(found.best), "table": found.table.to_dict("records")},
    )


def run_explain(job: Job, method: str | None) -> None:
    from ..api.explanation import explain

    (model,), options = job.prepare()
    options = {name: options[name] for name in ("fixed", "missing", "integrate")}
    found = job.call(explain, model, *job.rows.data, method=method, show=False, **options)
    if job.as_json:
        print_json(dataclasses.asdict(found) | job.account)
    else:
        print(found.text)
