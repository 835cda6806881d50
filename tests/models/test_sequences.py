"""The forms that a chain's sequences come in."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import emzoo
from emzoo import DataError
from emzoo.models import HiddenMarkov

rng = np.random.default_rng(5)
TOSSES = ["".join(rng.choice(["H", "T"], n)) for n in (12, 20, 9, 15)]
LEVELS = rng.normal(4.0 * (np.arange(120) // 5 % 2), 1).reshape(12, 10)
SYMBOLS, CHAIN = HiddenMarkov(2, "categorical"), HiddenMarkov(2)


def encoded(model, data):
    bound = model.bind(data)
    return [x.tolist() for x in bound.encode(*bound.check_inputs((data,)))]


@pytest.mark.parametrize(
    "data",
    [
        TOSSES,
        tuple(TOSSES),
        np.array(TOSSES),
        pd.Series(TOSSES, name="game"),
        pd.Series([*map(list, TOSSES)]),
        ["", *TOSSES, None],
        pd.DataFrame({"game": [*map(list, TOSSES)]}),
        pd.Series(TOSSES, dtype="category"),
        [[], *map(list, TOSSES)],
    ],
)
def test_strings_are_sequences_of_letters(data):
    assert encoded(SYMBOLS, data) == [[x == "T" for x in "".join(TOSSES)], [12, 20, 9, 15]]


def test_a_fit_reads_new_strings_by_its_symbols():
    letters = emzoo.fit(SYMBOLS, TOSSES[1], starts=4)
    assert_allclose(
        letters.log_prob(["HT", "HT", "T"]), letters.log_prob([["H", "T"], ["H", "T"], ["T"], []])
    )
    words = emzoo.fit(SYMBOLS, ["heads" if x == "H" else "tails" for x in TOSSES[1]], starts=4)
    assert_allclose(words.log_prob(["heads", "tails"]), letters.log_prob("HT"))
    assert_allclose(words.log_prob("tails"), letters.log_prob("T"))


@pytest.mark.parametrize(
    "symbols",
    [
        list("abcab"),
        ["walk", "shop", "clean"],
        ["AAA", "AA", "BBB", "AA", "AAA"],
        ["neither agree nor disagree", "agree", "disagree"] * 4,
        ["".join(x) for x in rng.choice(list("ACGT"), (150, 3))],
        ["it", "was", "the", "best", "of", "times", "it", "was", "the", "worst", "of", "times"],
    ],
)
def test_words_are_the_symbols_of_one_sequence(symbols):
    for data in symbols, pd.Series(symbols), pd.DataFrame({"word": symbols}):
        assert set(SYMBOLS.bind(data).categories) == set(symbols)


@pytest.mark.parametrize("strings", [["ACG", "GGAT", "TTA", "CA"], ["EEEUUE", "EEEEEE"] * 3])
def test_unclear_strings_are_refused_with_both_remedies(strings):
    with pytest.raises(DataError, match=r"list\(each\).*list\(strings\)"):
        SYMBOLS.bind(strings)
    assert encoded(SYMBOLS, [list(each) for each in strings])[1] == [*map(len, strings)]
    assert encoded(SYMBOLS, [list(strings)])[1] == [len(strings)]


def test_equally_long_lists():
    with pytest.raises(DataError, match="12 sequences of 10 steps, or one sequence"):
        CHAIN.bind(LEVELS.tolist())
    assert encoded(CHAIN, LEVELS.reshape(3, 40).tolist())[1] == [40] * 3
    assert encoded(CHAIN, LEVELS.reshape(60, 2).tolist())[1] == [60]
    for bound, lengths in (CHAIN.bind(list(LEVELS)), [10] * 12), (CHAIN.bind(LEVELS), [12]):
        assert bound.encode(LEVELS.tolist())[1].tolist() == lengths


def test_sequences_with_columns():
    cube = LEVELS.reshape(4, 15, 2)
    frames = [pd.DataFrame(x, columns=["a", "b"]).iloc[:, :: (-1) ** i] for i, x in enumerate(cube)]
    for data in cube, cube.tolist(), frames, [frames[0][:0], *frames]:
        assert encoded(CHAIN, data) == [cube.reshape(60, 2).tolist(), [15] * 4]


def test_a_column_of_some_sequences_is_not_left_out():
    table = pd.DataFrame(LEVELS[:, :2], columns=["a", "b"])
    with pytest.raises(DataError, match="some sequences have the column 'b'"):
        CHAIN.bind([table[["a"]], table])


def test_series_may_be_named_for_their_sequences():
    series = [pd.Series(x, name=f"animal {i}") for i, x in enumerate(LEVELS)]
    assert encoded(CHAIN, series) == [LEVELS.reshape(-1, 1).tolist(), [10] * 12]


@pytest.mark.parametrize("method", ["em", "map-em"])
def test_padding_counts_for_nothing(method):
    ragged = [x[: 5 + i % 6] for i, x in enumerate(LEVELS)]
    padded = np.array([np.r_[x, [np.nan] * (10 - len(x))] for x in [*ragged, []]])[..., None]
    right, fit = (emzoo.fit(CHAIN, each, method=method, starts=8) for each in (ragged, padded))
    assert_allclose([fit.bic, fit.icl], [right.bic, right.icl], atol=1e-3)
    assert_allclose(fit.predict_proba()[~np.isnan(padded.ravel())], right.predict_proba(), atol=1e-4)
