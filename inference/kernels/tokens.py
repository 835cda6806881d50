"""One pass over the tokens of a topic model. `latents/admixture.py` has the same in torch."""

import numpy as np

from .compiling import kernel


@kernel
def share_tokens(
    documents: np.ndarray,
    codes: np.ndarray,
    counts: np.ndarray,
    shares: np.ndarray,
    table: np.ndarray,
    weights: np.ndarray,
    by_document: np.ndarray,
    by_code: np.ndarray,
    logs: np.ndarray,
) -> None:
    """Each token's responsibilities are shares[document] * table[code] over their sum. Add them to
    `by_document`; unless `logs` is empty, add the sums' logs to it and the weighted ones to `by_code`.
    """
    size, product, last = table.shape[1], 1.0, 0
    for token in range(len(codes)):
        document, code = documents[token], codes[token]
        count, total = counts[token] if len(counts) else 1.0, 1e-100
        for k in range(size):
            total += shares[document, k] * table[code, k]
        scale = count / total
        if not len(logs):
            for k in range(size):
                by_document[document, k] += scale * shares[document, k] * table[code, k]
            continue
        weight = weights[document]
        for k in range(size):
            own = scale * shares[document, k] * table[code, k]
            by_document[document, k] += own
            by_code[code, k] += weight * own
        if document != last or not 1e-150 < product < 1e150:  # one logarithm serves many tokens
            logs[last] += np.log(product)
            product, last = 1.0, document
        if count == 1:
            product *= total
        else:
            logs[document] += count * np.log(total)
    if len(logs):
        logs[last] += np.log(product)
