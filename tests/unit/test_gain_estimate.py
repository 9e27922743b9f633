"""The interval, the verdicts and the decision to bypass, against known truths."""

import math
import random

import pytest

from support.admin import make_transfers
from warpproxy.gain import trials
from warpproxy.gain.estimate import Moments, compare, t_quantile
from warpproxy.gain.report import describe
from warpproxy.gain.tally import Comparison, Stratum
from warpproxy.gain.trials import Trials

RATES = {
    "lognormal": lambda draw: draw.lognormvariate(0, 0.6),
    "heavy tail": lambda draw: 1 / draw.paretovariate(2),
    "small and large": lambda draw: draw.choice([1, 1, 1, 30]) * draw.uniform(0.5, 1.5),
}


def compared(*batches):
    comparison = Comparison()
    for holdout_percent, samples in batches:
        for sample in samples:
            stratum = Stratum(holdout_percent, sample.is_upload)
            comparison.strata[stratum][sample.is_proxied].add(sample)
    return describe(comparison)


@pytest.mark.parametrize(("count", "holdout"), [(60, 0.5), (200, 0.1)])
@pytest.mark.parametrize("shape", RATES)
def test_the_interval_covers_the_truth_95_times_in_100(shape, count, holdout):
    draw, covered = random.Random(1), []
    for _ in range(1000):
        proxied, direct = Moments(), Moments()
        for _ in range(count):
            if draw.random() < holdout:
                direct.add(RATES[shape](draw))
            else:
                proxied.add(3 * RATES[shape](draw))
        if estimate := compare([(proxied, direct)]):
            covered.append(estimate.low <= 3 <= estimate.high)
    assert len(covered) > 950
    assert 0.935 <= sum(covered) / len(covered) <= 0.985


@pytest.mark.parametrize(
    ("probability", "freedom", "tabled"), [(0.975, 9, 2.262), (0.975, 60, 2.0), (0.9995, 9, 4.781)]
)
def test_students_quantiles(probability, freedom, tabled):
    assert t_quantile(probability, freedom) == pytest.approx(tabled, rel=0.005)


@pytest.mark.parametrize(
    ("ratio", "count", "verdict", "opening"),
    [
        (3, 18, "too_few_samples", "Too few samples: 9 proxied and 9 direct"),
        (3, 20, "faster", "Faster: "),
        (1, 60, "no_gain", "No gain: "),
        (1.03, 4000, "no_gain", "No gain: "),
        (0.5, 60, "slower", "Slower: "),
    ],
)
def test_the_verdict_is_said_in_words(ratio, count, verdict, opening):
    report = compared((50, make_transfers(ratio, count)))
    assert (report["verdict"], report["summary"][: len(opening)]) == (verdict, opening)
    if verdict == "too_few_samples":
        assert report["ratio"] is report["low"] is report["high"] is None
    else:
        assert report["ratio"] == pytest.approx(ratio, rel=0.15)
        assert report["added_delay"]["us"] == pytest.approx(10_000, abs=600)
        assert report["added_connect_time"] is None


def test_a_change_of_holdout_between_a_slow_and_a_fast_time_is_no_gain():
    slow = [each for each in make_transfers(1, 200, bytes=200_000) if not each.is_proxied]
    slow += make_transfers(1, 24, seed=2, bytes=200_000)
    fast = [each for each in make_transfers(1, 200, seed=3) if each.is_proxied]
    fast += make_transfers(1, 24, seed=4)
    assert compared((50, slow + fast))["ratio"] > 5
    assert compared((90, slow), (10, fast))["ratio"] == pytest.approx(1, abs=0.15)


def test_groups_that_contend_are_flagged():
    apart, together = make_transfers(2), make_transfers(2, is_contended=True)
    assert not compared((50, apart + together[:4]))["shared_bottleneck"]
    assert compared((50, apart + together))["shared_bottleneck"]


def test_identical_samples_have_an_interval_of_no_width():
    group = Moments(20, 20 * math.log(7), 20 * math.log(7) ** 2)
    estimate = compare([(group, group)])
    assert (estimate.low, estimate.high) == pytest.approx((1, 1))


def test_a_loser_is_bypassed_and_then_judged_afresh():
    judge = Trials()
    samples = make_transfers(0.5) + make_transfers(2, peer="2001:db8::1")
    assert judge.judge(samples, 50, 0, 100).keys() == {"192.0.2.0/24"}
    assert judge.judge(make_transfers(0.5), 50, 1, 100) == {}
    assert (judge.expire(99), judge.expire(100)) == ([], ["192.0.2.0/24"])
    assert judge.judge(make_transfers(1), 50, 101, 100) == {}


def test_a_loss_one_way_does_not_undo_a_gain_the_other_way():
    downloads = make_transfers(0.7, is_upload=False)
    assert Trials().judge(downloads, 50, 0, 100)
    assert not Trials().judge(downloads + make_transfers(3), 50, 0, 100)


def test_looking_after_every_sample_does_not_find_a_loss_that_is_not_there():
    for seed in range(30):
        judge = Trials()
        for sample in make_transfers(1, 100, seed=seed):
            assert not judge.judge([sample], 50, 0, 100)


def test_old_wins_do_not_hide_a_new_loss():
    judge = Trials()
    judge.judge(make_transfers(3, 400), 50, 0, 100)
    assert judge.judge(make_transfers(0.5), 50, trials.LONGEST_TRIAL_S + 1, 100)
