"""Which units belong together, for errors that allow for clusters."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import DataError
from ..models.support.formats import has_index, plain
from .binding import Binding
from .weights import weights_for


def clusters_for(binding: Binding, data: Sequence[Any] | None, cluster: Any) -> Tensor:
    """A number for each unit, from labels that are paired with the data as weights are."""
    data = binding.data_among(data) if data else ()
    if isinstance(cluster, str):
        tables = [x for x in data if cluster in getattr(x, "columns", ())]
        if not tables:
            raise DataError(f"The fit's data have no column {cluster!r}. Pass its values as cluster.")
        cluster = tables[0][cluster]
    labels = plain(cluster)
    if np.ndim(labels) != 1:
        raise DataError("cluster must be one label for each row, item or sequence, or a column's name.")
    codes, names = pd.factorize(labels if has_index(labels) else np.asarray(labels, object))
    if (codes < 0).any():
        raise DataError.of("Row {row} has no cluster. Give every row one.", row=int(codes.argmin()))
    if len(names) < 2:
        raise DataError("cluster has only one value, but errors need several clusters to compare.")
    try:
        found = weights_for(binding, data, pd.Series(codes, labels.index) if has_index(labels) else codes)
    except DataError as error:
        raise DataError(str(error).replace("sample_weight", "cluster")) from None
    return torch.as_tensor(found).long()
