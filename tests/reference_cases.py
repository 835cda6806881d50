"""The best known optima of public data sets, as mclust, OpenMx, flexmix, poLCA, mixtools, pscl and hmmlearn
found them from many starts. Log likelihoods include all constants; spikes on a few rows do not count.
"""

from typing import NamedTuple

import numpy as np

from emzoo import datasets
from emzoo.models import (
    BinomialMixture,
    GaussianMixture,
    HiddenMarkov,
    LatentClass,
    Model,
    PoissonMixture,
    RegressionMixture,
    ZeroInflatedPoisson,
)


class Case(NamedTuple):
    model: Model
    dataset: str
    log_likelihood: float
    n_params: int
    n_rows: int
    columns: str = ""
    """Separated by spaces; all of them if empty."""


CASES = {
    "height_weight_full_k2": Case(
        GaussianMixture(2), "height-weight", -1408.388207, 11, 200, "height weight"
    ),
    "faithful_full_k3": Case(GaussianMixture(3), "faithful", -1114.439873, 17, 272),
    "galaxies_full_k4": Case(GaussianMixture(4), "galaxies", -763.889697, 11, 82),
    "iris_full_k3": Case(
        GaussianMixture(3), "iris", -180.185477, 44, 150, "sepal_length sepal_width petal_length petal_width"
    ),
    "crabs_tied_k4": Case(GaussianMixture(4, "tied"), "crabs", -1349.052492, 38, 200, "fl rw cl cw bd"),
    "diabetes_diag_k4": Case(
        GaussianMixture(4, "diag"), "diabetes", -2332.128055, 27, 145, "glucose insulin sspg"
    ),
    "iris_spherical_k6": Case(
        GaussianMixture(6, "spherical"),
        "iris",
        -265.199954,
        35,
        150,
        "sepal_length sepal_width petal_length petal_width",
    ),
    "airquality_full_k1": Case(GaussianMixture(1), "airquality", -2326.697383, 14, 153),
    "airquality_full_k2": Case(GaussianMixture(2), "airquality", -2273.514600, 29, 153),
    "london_deaths_k2": Case(PoissonMixture(2), "london-deaths", -1989.945860, 3, 1096),
    "saxony_k2": Case(BinomialMixture(2), "saxony", -12492.406222, 3, 6115),
    "carcinoma_k4": Case(LatentClass(4), "carcinoma", -289.285849, 31, 118),
    "election_k3": Case(LatentClass(3), "election", -21311.535671, 110, 1785),
    "tone_k2": Case(RegressionMixture(2), "tone", 145.416848, 7, 150),
    "biochemists_zip": Case(ZeroInflatedPoisson(), "biochemists", -1679.391084, 2, 915),
    "earthquakes_hmm_k2": Case(HiddenMarkov(2, "poisson"), "earthquakes", -341.878701, 5, 107, "count"),
    "earthquakes_hmm_k3": Case(HiddenMarkov(3, "poisson"), "earthquakes", -328.527483, 11, 107, "count"),
    "geyser_hmm_k3": Case(HiddenMarkov(3), "geyser", -1050.326250, 14, 299, "waiting"),
}


def model_and_data(name):
    """The arguments of `emzoo.fit` for a case: (model, *data)."""
    case = CASES[name]
    table = datasets.load(case.dataset)
    return case.model, *case.model.from_table(table[case.columns.split()] if case.columns else table)


def near_optimum(name):
    """The stored parameters as an `init`, with the probabilities moved just off the boundary."""
    init = {site: np.array(x, dtype=float) for site, x in PARAMS[name].items()}
    for site, x in init.items():
        if site in ("weights", "start", "transitions") or site.endswith("_probs"):
            init[site] = (x + 1e-4) / (x + 1e-4).sum(-1, keepdims=True)
    return init


# Each optimum to four digits.
PARAMS = {
    "height_weight_full_k2": {
        "weights": [0.5826, 0.4174],
        "means": [[165.7, 57.43], [177.4, 76.18]],
        "covariances": [[[41.64, 29.17], [29.17, 45.14]], [[52.59, 50.47], [50.47, 155.4]]],
    },
    "faithful_full_k3": {
        "weights": [0.1273, 0.2292, 0.6435],
        "means": [[1.836, 52.08], [2.15, 55.84], [4.291, 79.98]],
        "covariances": [
            [[0.003979, -0.08664], [-0.08664, 23.63]],
            [[0.07213, 0.3257], [0.3257, 34.43]],
            [[0.1684, 0.9211], [0.9211, 35.83]],
        ],
    },
    "galaxies_full_k4": {
        "weights": [0.03658, 0.08537, 0.6703, 0.2078],
        "means": [[33040], [9710], [21910], [19750]],
        "covariances": [[[849600]], [[178500]], [[5142000]], [[189100]]],
    },
    "iris_full_k3": {
        "weights": [0.3675, 0.3333, 0.2992],
        "means": [[6.545, 2.949, 5.48, 1.985], [5.006, 3.428, 1.462, 0.246], [5.915, 2.778, 4.202, 1.297]],
        "covariances": [
            [
                [0.387, 0.09221, 0.3028, 0.06165],
                [0.09221, 0.1103, 0.08429, 0.05601],
                [0.3028, 0.08429, 0.3278, 0.07453],
                [0.06165, 0.05601, 0.07453, 0.0858],
            ],
            [
                [0.1218, 0.09723, 0.01603, 0.01012],
                [0.09723, 0.1408, 0.01146, 0.009112],
                [0.01603, 0.01146, 0.02956, 0.005948],
                [0.01012, 0.009112, 0.005948, 0.01088],
            ],
            [
                [0.2753, 0.09694, 0.1847, 0.05439],
                [0.09694, 0.09265, 0.09114, 0.043],
                [0.1847, 0.09114, 0.2006, 0.06098],
                [0.05439, 0.043, 0.06098, 0.032],
            ],
        ],
    },
    "crabs_tied_k4": {
        "weights": [0.2214, 0.3382, 0.1644, 0.276],
        "means": [
            [18.18, 15.33, 35.74, 40.33, 16.13],
            [12.88, 11.53, 27.24, 31.56, 11.41],
            [16.5, 12.74, 35.87, 41.2, 15],
            [16.28, 12.14, 32.92, 36.37, 14.98],
        ],
        "covariances": [
            [7.919, 5.643, 16.97, 19.01, 7.834],
            [5.643, 4.514, 12.34, 13.92, 5.685],
            [16.97, 12.34, 36.97, 41.38, 17.04],
            [19.01, 13.92, 41.38, 46.52, 19.09],
            [7.834, 5.685, 17.04, 19.09, 7.972],
        ],
    },
    "diabetes_diag_k4": {
        "weights": [0.5371, 0.2791, 0.1218, 0.06202],
        "means": [[90.68, 356.2, 164.3], [105.1, 501.1, 300.3], [200.7, 983.8, 100], [314.4, 1448, 30.1]],
        "covariances": [
            [53.53, 1965, 2474],
            [182.3, 12760, 24020],
            [2289, 23050, 1384],
            [726.2, 4881, 226.1],
        ],
    },
    "iris_spherical_k6": {
        "weights": [0.07701, 0.1792, 0.1652, 0.1541, 0.2757, 0.1487],
        "means": [
            [7.486, 3.129, 6.315, 2.052],
            [5.247, 3.675, 1.502, 0.2802],
            [5.514, 2.597, 3.91, 1.205],
            [4.725, 3.141, 1.415, 0.2062],
            [6.198, 2.855, 4.765, 1.593],
            [6.578, 3.076, 5.545, 2.16],
        ],
        "covariances": [0.09836, 0.04309, 0.08482, 0.03696, 0.09024, 0.05172],
    },
    "airquality_full_k1": {
        "weights": [1],
        "means": [[41.87, 184.8, 9.958, 77.88]],
        "covariances": [
            [
                [1044, 942.5, -64.64, 209.6],
                [942.5, 8091, -17.34, 238.1],
                [-64.64, -17.34, 12.33, -15.17],
                [209.6, 238.1, -15.17, 89.01],
            ]
        ],
    },
    "airquality_full_k2": {
        "weights": [0.312, 0.688],
        "means": [[77.49, 233, 7.642, 86.84], [24.06, 163.6, 11.01, 73.82]],
        "covariances": [
            [
                [811, -152.2, -44.21, 35.45],
                [-152.2, 1685, 34.93, -40.1],
                [-44.21, 34.93, 7.763, -2.887],
                [35.45, -40.1, -2.887, 25.59],
            ],
            [
                [169.8, 325.3, -11.12, 55.62],
                [325.3, 9495, 31.9, 80.64],
                [-11.12, 31.9, 10.87, -7.077],
                [55.62, 80.64, -7.077, 64.92],
            ],
        ],
    },
    "london_deaths_k2": {"weights": [0.3599, 0.6401], "rates": [1.256, 2.663]},
    "saxony_k2": {"weights": [0.28, 0.72], "probs": [0.6164, 0.4814]},
    "carcinoma_k4": {
        "weights": [0.343, 0.3751, 0.09364, 0.1882],
        "a_probs": [[0, 1], [0.9422, 0.05779], [0, 1], [0.4634, 0.5366]],
        "b_probs": [[0, 1], [0.8584, 0.1416], [0.0905, 0.9095], [0, 1]],
        "c_probs": [[0.1561, 0.8439], [1, 0], [0.01852, 0.9815], [1, 0]],
        "d_probs": [[0.2421, 0.7579], [1, 0], [1, 0], [0.9404, 0.05965]],
        "e_probs": [[0, 1], [0.9443, 0.0557], [0, 1], [0.2341, 0.7659]],
        "f_probs": [[0.3823, 0.6177], [1, 0], [1, 0], [1, 0]],
        "g_probs": [[0, 1], [1, 0], [0, 1], [0.3482, 0.6518]],
    },
    "election_k3": {
        "weights": [0.2779, 0.4313, 0.2908],
        "moralg_probs": [
            [0.5915, 0.3633, 0.0199, 0.0253],
            [0.1057, 0.665, 0.2093, 0.01996],
            [0.1446, 0.3649, 0.2677, 0.2228],
        ],
        "caresg_probs": [
            [0.4834, 0.4107, 0.05058, 0.05532],
            [0.02823, 0.5578, 0.3437, 0.07028],
            [0.05222, 0.2348, 0.3946, 0.3183],
        ],
        "knowg_probs": [
            [0.6823, 0.2892, 0, 0.02854],
            [0.05532, 0.8143, 0.1257, 0.004663],
            [0.1795, 0.5002, 0.2368, 0.08355],
        ],
        "leadg_probs": [
            [0.4651, 0.452, 0.04868, 0.03417],
            [0.01948, 0.5554, 0.3905, 0.03463],
            [0.0447, 0.2239, 0.4392, 0.2922],
        ],
        "dishong_probs": [
            [0.04165, 0.05232, 0.2739, 0.6322],
            [0.02595, 0.1863, 0.5265, 0.2613],
            [0.2025, 0.3326, 0.2844, 0.1805],
        ],
        "intelg_probs": [
            [0.6892, 0.2682, 0.01357, 0.0291],
            [0.05847, 0.8271, 0.1039, 0.01055],
            [0.2295, 0.4905, 0.1945, 0.08547],
        ],
        "moralb_probs": [
            [0.1317, 0.3768, 0.3318, 0.1596],
            [0.04398, 0.6771, 0.247, 0.0319],
            [0.5157, 0.4374, 0.03358, 0.0133],
        ],
        "caresb_probs": [
            [0.0221, 0.1188, 0.3968, 0.4624],
            [0.002961, 0.3893, 0.4529, 0.1548],
            [0.2883, 0.5856, 0.1003, 0.02584],
        ],
        "knowb_probs": [
            [0.1115, 0.3375, 0.3271, 0.2239],
            [0.0113, 0.6784, 0.2738, 0.0365],
            [0.4202, 0.5369, 0.04292, 0],
        ],
        "leadb_probs": [
            [0.04426, 0.2759, 0.4011, 0.2788],
            [0.0278, 0.6333, 0.2915, 0.04748],
            [0.4476, 0.5182, 0.02694, 0.007321],
        ],
        "dishonb_probs": [
            [0.09855, 0.3103, 0.3567, 0.2345],
            [0.02062, 0.1764, 0.5689, 0.2341],
            [0.02989, 0.07646, 0.2377, 0.6559],
        ],
        "intelb_probs": [
            [0.1581, 0.384, 0.2743, 0.1836],
            [0.02844, 0.7182, 0.2238, 0.02956],
            [0.46, 0.5133, 0.02434, 0.002392],
        ],
    },
    "tone_k2": {
        "weights": [0.3719, 0.6281],
        "intercepts": [0.003202, 1.561],
        "slopes": [[0.9989], [0.2176]],
        "variances": [2.047e-05, 0.04712],
    },
    "biochemists_zip": {"zero_weight": 0.2066, "rate": 2.134},
    "earthquakes_hmm_k2": {
        "transitions": [[0.881, 0.119], [0.07163, 0.9284]],
        "rates": [26.02, 15.42],
        "start": [0, 1],
    },
    "earthquakes_hmm_k3": {
        "transitions": [[0.9064, 0.0404, 0.05316], [0.0321, 0.9393, 0.02861], [0.1903, 0, 0.8097]],
        "rates": [19.71, 13.13, 29.71],
        "start": [0, 1, 0],
    },
    "geyser_hmm_k3": {
        "transitions": [[0, 0, 1], [0.2989, 0.5778, 0.1233], [0.6676, 0.2705, 0.06189]],
        "means": [[55.31], [75.34], [84.95]],
        "covariances": [[[33.94]], [[14.74]], [[29.64]]],
        "start": [0, 1, 0],
    },
}
