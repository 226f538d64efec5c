"""The options that each engine takes."""

import pytest

import visitant as vt
from visitant.inference.registry import ENGINES

SPECIFIC_OPTIONS = {
    "warmup": 5,
    "sweeps": 5,
    "max_sweeps": 5,
    "log_likelihood": True,
    "until": "log_rate",
    "candidates": 4,
    "checkpoints": "unused",
    "top": 4,
}
UNSUPPORTED = [
    (name, option)
    for name, engine in ENGINES.items()
    for option in SPECIFIC_OPTIONS
    if option not in engine.supported_options
]


@pytest.mark.parametrize(("engine", "option"), UNSUPPORTED)
def test_an_unsupported_option_is_rejected(shop_log, engine, option):
    with pytest.raises(vt.InputError, match=f"'{engine}' does not take the option {option}"):
        vt.VisitModel().fit(shop_log, engine=engine, **{option: SPECIFIC_OPTIONS[option]})


def test_an_unknown_engine_is_rejected(shop_log):
    with pytest.raises(vt.InputError, match=r"engine must be one of 'gibbs', .*, not 'stan'"):
        vt.VisitModel().fit(shop_log, engine="stan")


def test_em_is_within_the_gibbs_intervals(shop_em, shop_fit):
    """Both fit the same data, so they differ only by approximation and Monte Carlo error."""
    expected, actual = (fit.population() for fit in (shop_fit, shop_em))
    means = expected.filter(regex=r"^(log_rate|log_lift|activity)(\[|$)", axis=0)
    assert len(means) == 10
    assert actual.loc[means.index, "mean"].between(means["lower"], means["upper"]).all()
