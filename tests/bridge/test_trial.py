import numpy as np

from shrinkship_bridge.runtimes.trial import MIN_RUNS, p95_at_most, sample_times


def calls(p95_ms, seed):
    return iter((p95_ms * np.random.default_rng(seed).lognormal(-0.1645, 0.1, 1000)).tolist()).__next__


def test_a_trial_far_from_its_budget_on_either_side_is_short():
    assert [len(sample_times(calls(p95_ms, 0), 100)) for p95_ms in (40, 200)] == [MIN_RUNS, MIN_RUNS]


def test_a_trial_tells_a_p95_just_over_the_budget_from_one_just_under():
    def passes(p95_ms):
        return sum(p95_at_most(sample_times(calls(p95_ms, seed), 20)) <= 20 for seed in range(100))

    assert passes(20.6) <= 2
    assert passes(19) >= 95
