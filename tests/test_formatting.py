"""What Jupyter shows."""

from xml.etree import ElementTree

import bayesq as bq

NAME = "<b>$5 & $6</b>"
PRIOR = bq.either({NAME: bq.independent(1), "other": bq.independent(2)}, [3, 1])


def extract_text(value):
    table = ElementTree.fromstring(value._repr_html_().replace("<br>", "<br/>"))
    assert table.find(".//b") is None
    return list(table.itertext())


def test_names_stay_text():
    problem = bq.Problem(bq.Grid(**{"<b>": [0, 1]}), PRIOR, beta=2)
    assert {NAME, "other", "beta", repr(problem.domain)} <= set(extract_text(problem))
    assert {f"{NAME}: 0.75", "other: 0.25", "exact"} <= set(extract_text(bq.sample(problem)))


def test_long_lists_are_truncated():
    prior = bq.either([bq.independent(1).around(k) for k in range(50)])
    assert "... and 40 more" in extract_text(bq.sample(bq.Problem(bq.Grid(x=[0]), prior)))


def test_a_question_shows_what_its_methods_apply_to():
    q = bq.value()
    assert repr((2 * q).exp()) == "(2 * value()).exp()"
    assert repr((-q) ** 2) == "(-value()) ** 2"
    assert repr((2 * q + 1).exp()) == "(2 * value() + 1).exp()"
    assert repr((q * q).between(0)) == "(value() * value()).between(lower=0)"
