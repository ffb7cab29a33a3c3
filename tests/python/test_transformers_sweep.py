"""Every causal language model that transformers has, and that shrinks, against stock."""

import transformers

from sweep import sweep, totals


def test_sweep():
    outcomes = dict(sweep())
    built = {name: outcome for name, outcome in outcomes.items() if outcome}
    assert {name: each.wrong for name, each in built.items() if each.wrong} == {}
    assert {name: each[:2] for name, each in built.items() if each.reported != each.ran} == {}
    counts = totals(list(outcomes.values()))
    assert counts["fused"] >= 135, transformers.__version__
    assert counts["loss"] >= 110
    assert counts["attention"] >= 110
    assert counts["mlp"] >= 100
    assert counts["experts"] >= 30
    assert counts["norm"] >= 70
    assert counts["rope"] >= 50
    assert counts["layer"] >= 25
    for kind in "plain", "padded", "cache":
        assert sum(kind in each.compared for each in built.values()) >= 135, kind
