"""The title, credit and default columns of each bundled data set."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Description:
    """The record of one data set."""

    name: str
    title: str
    source: str
    licence: str
    """The licence of the package the table was taken from; the publication may have its own terms."""
    columns: tuple[str, ...]
    """The columns a model should use by default: no labels, no years."""


_DESCRIPTIONS = (
    Description(
        name="three-coin",
        title="Ten tosses in the three-coin experiment",
        source="Li Hang, Statistical Learning Methods, Example 9.1",
        licence="none stated; ten numbers quoted from the book",
        columns=("heads",),
    ),
    Description(
        name="exercise-9.3",
        title="Fifteen points for a mixture of two Gaussians",
        source="Li Hang, Statistical Learning Methods, Exercise 9.3",
        licence="none stated; fifteen numbers quoted from the book",
        columns=("y",),
    ),
    Description(
        name="sheared-blobs",
        title="Two simulated Gaussian groups, one of them sheared",
        source="Simulated with numpy.random.RandomState(0)",
        licence="none needed; simulated for emzoo",
        columns=("x1", "x2"),
    ),
    Description(
        name="height-weight",
        title="Height (cm) and weight (kg) of 200 adults",
        source="C. Davis (1990), Appetite 15, 13-21; taken from R carData 3.0-5, Davis",
        licence="GPL >= 2",
        columns=("height", "weight"),
    ),
    Description(
        name="faithful",
        title="Eruptions of Old Faithful and the waits between them",
        source="Härdle (1991), Smoothing Techniques with Implementation in S; see also Azzalini and Bowman"
        " (1990); taken from R 4.2.2 datasets, faithful",
        licence="GPL-2 or GPL-3",
        columns=("eruptions", "waiting"),
    ),
    Description(
        name="galaxies",
        title="Velocities (km/s) of 82 galaxies",
        source="Postman, Huchra and Geller (1986), Astronomical Journal; Roeder (1990), JASA 85, 617-624; "
        "taken from R MASS 7.3-58.2, galaxies",
        licence="GPL-2 or GPL-3",
        columns=("velocity",),
    ),
    Description(
        name="iris",
        title="Sepals and petals of three species of iris",
        source="Anderson (1935); Fisher (1936), Annals of Eugenics 7, 179-188; taken from R 4.2.2 "
        "datasets, iris",
        licence="GPL-2 or GPL-3",
        columns=("sepal_length", "sepal_width", "petal_length", "petal_width"),
    ),
    Description(
        name="crabs",
        title="Five measurements of crabs of two colour forms and both sexes",
        source="Campbell and Mahon (1974), Australian Journal of Zoology 22, 417-425; taken from R MASS "
        "7.3-58.2, crabs",
        licence="GPL-2 or GPL-3",
        columns=("fl", "rw", "cl", "cw", "bd"),
    ),
    Description(
        name="diabetes",
        title="Glucose and insulin measurements of 145 adults",
        source="Reaven and Miller (1979), Diabetologia 16, 17-24; taken from R mclust 6.0.0, diabetes",
        licence="GPL >= 2",
        columns=("glucose", "insulin", "sspg"),
    ),
    Description(
        name="airquality",
        title="Daily air quality in New York, with missing cells",
        source="New York State Department of Conservation and the National Weather Service; Chambers, "
        "Cleveland, Kleiner and Tukey (1983), Graphical Methods for Data Analysis; taken from R "
        "4.2.2 datasets, airquality",
        licence="GPL-2 or GPL-3",
        columns=("ozone", "solar_r", "wind", "temp"),
    ),
    Description(
        name="london-deaths",
        title="Death notices per day in London",
        source="Hasselblad (1969), JASA 64, 1459-1471; taken from R SQUAREM 2021.1, the frequency table in"
        " its vignette",
        licence="GPL >= 2",
        columns=("deaths",),
    ),
    Description(
        name="saxony",
        title="Boys in Saxon families of twelve children",
        source="Geissler's Saxony birth records, as given by Sokal and Rohlf (1969), Biometry, and Lindsey"
        " (1995); taken from R vcd 1.4-11, Saxony",
        licence="GPL-2",
        columns=("boys", "children"),
    ),
    Description(
        name="carcinoma",
        title="Diagnoses of 118 slides by seven pathologists",
        source="Agresti (2002), Categorical Data Analysis, 2nd edition; taken from R poLCA 1.6.0.1, "
        "carcinoma",
        licence="GPL >= 2",
        columns=("a", "b", "c", "d", "e", "f", "g"),
    ),
    Description(
        name="election",
        title="Voters' ratings of two candidates' traits, with missing cells",
        source="The 2000 National Election Study, University of Michigan; taken from R poLCA 1.6.0.1, "
        "election",
        licence="GPL >= 2",
        columns=(
            "moralg",
            "caresg",
            "knowg",
            "leadg",
            "dishong",
            "intelg",
            "moralb",
            "caresb",
            "knowb",
            "leadb",
            "dishonb",
            "intelb",
        ),
    ),
    Description(
        name="tone",
        title="A musician's tuning of tones with stretched overtones",
        source="E. A. Cohen (1980), Inharmonic Tone Perception, Stanford dissertation; de Veaux (1989), "
        "CSDA 8, 227-245; taken from R mixtools 2.0.0, tonedata",
        licence="GPL >= 2",
        columns=("stretchratio", "tuned"),
    ),
    Description(
        name="biochemists",
        title="Articles published by doctoral students in biochemistry",
        source="J. S. Long (1990), Social Forces 68, 1297-1316; taken from R pscl 1.5.5, bioChemists",
        licence="GPL-2",
        columns=("articles",),
    ),
    Description(
        name="geyser",
        title="Successive waits and eruptions of Old Faithful",
        source="Azzalini and Bowman (1990), Applied Statistics 39, 357-365; taken from R MASS 7.3-58.2, "
        "geyser",
        licence="GPL-2 or GPL-3",
        columns=("waiting", "duration"),
    ),
    Description(
        name="earthquakes",
        title="Major earthquakes per year, 1900-2006",
        source="US Geological Survey counts, as given by Zucchini and MacDonald (2009), Hidden Markov "
        "Models for Time Series; taken from hmmlearn's Poisson HMM example",
        licence="BSD-3-Clause",
        columns=("count",),
    ),
    Description(
        name="holzinger-swineford",
        title="Scores of 301 children on nine mental tests",
        source="Holzinger and Swineford (1939), A Study in Factor Analysis, University of Chicago; taken "
        "from R lavaan 0.6-14, HolzingerSwineford1939",
        licence="GPL >= 2",
        columns=("x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9"),
    ),
    Description(
        name="biochemists-full",
        title="The biochemists' articles, with five predictors",
        source="J. S. Long (1990), Social Forces 68, 1297-1316; taken from R pscl 1.5.5, bioChemists",
        licence="GPL-2",
        columns=("articles",),
    ),
    Description(
        name="election-party",
        title="The voters who gave a party, from 1 (Democrat) to 7 (Republican)",
        source="The 2000 National Election Study, University of Michigan; taken from R poLCA 1.6.0.1, "
        "election",
        licence="GPL >= 2",
        columns=(
            "moralg",
            "caresg",
            "knowg",
            "leadg",
            "dishong",
            "intelg",
            "moralb",
            "caresb",
            "knowb",
            "leadb",
            "dishonb",
            "intelb",
        ),
    ),
    Description(
        name="tribolium",
        title="Eggs left uneaten by three species of flour beetle",
        source="Wang and Puterman (1998), Journal of Agricultural, Biological, and Environmental "
        "Statistics 3, 175-200; taken from R flexmix 2.3-18, tribolium",
        licence="GPL >= 2",
        columns=("remaining", "total"),
    ),
    Description(
        name="speed",
        title="Log response times, as the reward for accuracy changes",
        source="Dutilh, Wagenmakers, Visser and van der Maas (2011), Cognitive Science 35, 211-250; "
        "taken from R depmixS4 1.5-1, speed",
        licence="GPL >= 2",
        columns=("rt",),
    ),
    Description(
        name="sleepstudy",
        title="Reaction times (ms) of 18 people over ten days of little sleep",
        source="Belenky and others (2003), Journal of Sleep Research 12, 1-12; taken from R lme4 1.1-31, "
        "sleepstudy",
        licence="GPL >= 2",
        columns=("reaction", "days", "subject"),
    ),
    Description(
        name="nile",
        title="Yearly flow of the Nile at Aswan, 1871-1970",
        source="Cobb (1978), Biometrika 65, 243-251; Durbin and Koopman (2001), Time Series Analysis by "
        "State Space Methods; taken from R 4.2.2 datasets, Nile",
        licence="GPL-2 or GPL-3",
        columns=("flow",),
    ),
    Description(
        name="lsat6",
        title="Right and wrong answers to five questions of a law school test",
        source="Bock and Lieberman (1970), Psychometrika 35, 179-197; taken from R psych 2.2.9, lsat6",
        licence="GPL >= 2",
        columns=("q1", "q2", "q3", "q4", "q5"),
    ),
)

CATALOGUE = {description.name: description for description in _DESCRIPTIONS}
