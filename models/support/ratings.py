"""A long table of ratings: which columns are the item, the rater and the rating, and which items it has."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ...errors import DataError, Message
from .roles import in_role_order, named_roles
from .tables import column_names

ROLES = {
    "item": (
        "item",
        "task question image img photo document doc text sentence tweet object instance example patient",
        "subject case unit sample stimulus essay hit",
        "id",
    ),
    "rater": (
        "rater",
        "worker annotator coder judge labeler labeller observer reviewer grader assessor evaluator reader "
        "performer contributor turker marker examiner expert doctor pathologist",
        "user",
    ),
    "rating": (
        "rating",
        "label annotation",
        "answer response vote judgment judgement decision diagnosis grade",
        "score class category code value",
    ),
}
IF_WIDE = Message(
    " A wide table, with a column for each rater, needs a row for each rating instead{advice:: table.melt("
    "ignore_index=False, var_name='rater', value_name='rating').reset_index(names='item'), with the items' "
    "ids as its index}. Or fit it as it is with {advice:LatentClass}."
)


def rating_columns(names: Sequence[str]) -> tuple[str, ...]:
    """The names of the item, the rater and the rating."""
    return in_role_order(names, ROLES, IF_WIDE)


def with_index_columns(table: pd.DataFrame) -> pd.DataFrame:
    """A long table may hold its item or its rater in its index."""
    own, levels = column_names(table) or (), [name for name in table.index.names if isinstance(name, str)]
    found, in_index = named_roles(own, ROLES), named_roles(levels, ROLES)
    if len(found | in_index) < len(ROLES):
        return table
    wanted = [name for role, name in in_index.items() if role not in found]
    return table.assign(**{name: table.index.get_level_values(name) for name in wanted}) if wanted else table


def refuse_wide(table: pd.DataFrame) -> None:
    """Three columns may also be three raters, or an id and two raters. Their "raters" are then ratings."""
    if {"rater", "rating"} <= named_roles(column_names(table) or (), ROLES).keys():
        return
    table = table.dropna(how="all")
    items, raters, ratings = (column.dropna() for _, column in table.items())
    labels = ratings.unique()
    if not raters.isin(labels).mean() >= 0.5:
        return
    has_ids = len(table) > 1 and items.is_unique
    if has_ids or (items.isin(labels).mean() >= 0.5 and table.iloc[:, :2].duplicated().mean() > 0.25):
        raise DataError.of(
            "The table looks wide: its {which} columns all hold ratings.{remedy} If the columns are item, "
            "rater and rating, give them those names.",
            which="last two" if has_ids else "three",
            remedy=IF_WIDE,
        )


def items_of(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Each row's place among the sorted ids, -1 where it has none; and those ids."""
    codes, found = pd.factorize(column)
    places, ids = pd.factorize(np.asarray(found), sort=True)  # by value, whatever order a category has
    if ids.dtype.kind == "f" and (ids == ids.round()).all():  # a blank row makes whole numbers floats
        ids = ids.astype(np.int64)
    return np.append(places, -1)[codes], pd.Index(
        ids, name=column.name if isinstance(column.name, str) else "item"
    )
