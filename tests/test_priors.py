import pytest

import softleap as sl
from softleap.priors import as_prior


@pytest.mark.parametrize(
    "prior", [sl.Flat(), sl.Normal(), sl.Laplace(2), sl.SpikeSlab(None, 1), sl.DoublePareto(1, 3)]
)
def test_plain_form_round_trips(prior):
    assert as_prior(prior.to_plain()) == prior


@pytest.mark.parametrize(
    ("kind", "values", "name"),
    [
        (sl.Laplace, (0,), "scale"),
        (sl.Normal, (float("inf"),), "scale"),
        (sl.SpikeSlab, (1, 1.5), "inclusion"),
        (sl.DoublePareto, (1, None), "shape"),
    ],
)
def test_bad_values_are_refused(kind, values, name):
    with pytest.raises(ValueError, match=name):
        kind(*values)


def test_a_class_is_not_a_prior():
    with pytest.raises(TypeError, match="instance"):
        as_prior(sl.Laplace)
