"""The planner's costs against the stored times, and the script that refits them."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks import fit
from cuqmv._plan import costs
from cuqmv._plan.costs import COSTS


@pytest.fixture(scope="module")
def cells():
    return fit.read_cells(fit.TIMES)


def test_the_costs_choose_nearly_the_best_plan(cells):
    wrong = fit.scaled(np.random.default_rng(0).normal(0, 1.5, sum(map(len, COSTS))))
    assert fit.regrets(cells).mean() < 0.015 < fit.regrets(cells, wrong).mean()


def test_a_fit_finds_another_cards_costs(cells):
    pytest.importorskip("scipy")
    true = fit.scaled(np.random.default_rng(0).normal(0, 0.5, sum(map(len, COSTS))))
    made = [(plans, np.array([plan.cost(true) for plan in plans])) for plans, _ in cells[::4]]

    def error(tried):
        return np.mean([np.std([p.cost(tried) for p in plans] - t) / t.min() for plans, t in made])

    assert error(fit.fit(made)) < error(COSTS) / 2


def test_rewriting_changes_every_value():
    doubled, names = fit.scaled(np.full(sum(map(len, COSTS)), np.log(2))), {}
    exec(fit.rewritten(Path(costs.__file__).read_text(), doubled), names)
    np.testing.assert_allclose(np.hstack(names["COSTS"]), 2 * np.hstack(COSTS), rtol=0.01)
