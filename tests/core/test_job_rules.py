import pytest

from rankwatch.settings import Settings


def settings(*tables, **base):
    return Settings(job_rules=tables, **base)


@pytest.mark.parametrize(
    ("job", "expected"), [("llama-70b", 30), ("llama-7b", 20), ("Llama-7b", 10), ("a\nb", 10)]
)
def test_the_most_specific_pattern_wins_whatever_the_order(job, expected):
    rules = settings(
        {"jobs": "llama-70b", "stall_min_s": 30},
        {"jobs": "llama-70b*", "stall_min_s": 25},
        {"jobs": "llama-*", "stall_min_s": 20},
        {"jobs": "*", "stall_min_s": 10, "silence_s": 11},
        history_s=12,
    ).rules_for(job)
    assert (rules.stall_min_s, rules.silence_s, rules.history_s) == (expected, 11, 12)


def test_a_name_with_brackets_matches_itself():
    assert settings({"jobs": "a[3]", "silence_s": 1}).rules_for("a[3]").silence_s == 1


@pytest.mark.parametrize(("key", "value"), [("stall_min_s", 600), ("stall_max_s", 2)])
def test_a_stall_bound_takes_the_other_along(key, value):
    rules = settings({"jobs": "*", key: value}).rules_for("a")
    assert rules.stall_min_s == rules.stall_max_s == value
