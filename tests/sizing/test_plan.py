import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from gateway.errors import UsageError
from gateway.loadtest.commands.plan import main
from gateway.loadtest.fronts import NoGateway
from gateway.loadtest.records import Targets
from gateway.loadtest.schedule import Request, write_schedule
from gateway.loadtest.sizing.capacity import Planner, Trial
from gateway.loadtest.sizing.search import last_true, last_true_near
from gateway.simulator.profile import Profile, StepCost

# One request at a time, for exactly a second.
SERIAL = Profile("m", StepCost(base_s=0.5), 4096, 4096, max_sequences=1)


def evenly(rate, count, prompt_tokens=10, output_tokens=2):
    return [Request(f"r{n}", n / rate, prompt_tokens, output_tokens) for n in range(count)]


@pytest.fixture
def plan(tmp_path, capsys):
    def run(requests, *flags):
        write_schedule(requests, tmp_path / "schedule.jsonl")
        return main([str(tmp_path / "schedule.jsonl"), *flags]), capsys.readouterr().out

    return run


@pytest.mark.parametrize("first", [1, 8])
def test_search_finds_every_limit_without_repeating_a_trial(first):
    for limit in range(45):
        tried = []
        found = last_true(lambda n, t=tried, limit=limit: t.append(n) or n <= limit, 40, first)
        assert found == min(limit, 40)
        assert len(set(tried)) == len(tried) <= 11


def test_replicas_and_cliff_are_those_of_the_arithmetic():
    planner = Planner(evenly(2.5, 300), SERIAL, NoGateway(), Targets(1, 1), share=0.95)
    assert planner.replicas_needed() == 3
    margins = planner.margins(3)
    assert margins.on_target_to == pytest.approx(3 / 2.5, rel=0.03)
    assert margins.cliff_at == pytest.approx(3 / 2.5, rel=0.04)
    assert margins.on_target_to < margins.cliff_at


def test_count_known_to_be_enough_bounds_the_answer_when_a_larger_one_dips():
    planner = Planner(evenly(2.5, 100), SERIAL, NoGateway(), Targets(1, 1), share=0.95)
    planner.trial(3)
    planner.trials[4, 0] = Trial(good_share=0.94, most_open=10)
    assert planner.replicas_needed() == 3


def test_too_few_replicas_have_no_margin():
    slow = replace(SERIAL, cost=StepCost(base_s=1))
    planner = Planner(evenly(2.5, 50), slow, NoGateway(), Targets(2, 2), share=0.95)
    assert planner.margins(1).on_target_to < 1


def test_larger_pool_saves_replicas_where_memory_binds(plan, tmp_path):
    flags = ["--pool-tokens", "512", "--ttft", "500ms", "--plot", str(tmp_path / "plan.svg")]
    status, out = plan(evenly(3, 60, 200, 30), *flags)
    needed = dict(re.findall(r"^([\d,]+) +(\d+) ", out, re.MULTILINE))
    assert (status, needed) == (0, {"512": "3", "1,024": "2", "2,048": "1"})
    assert "Replicas needed: 3" in out
    assert len(ElementTree.parse(tmp_path / "plan.svg").findall("{*}polyline")) == 3


def test_a_knee_of_one_costs_replicas(plan):
    requests = evenly(2, 30, 10, 20)
    assert "Replicas needed: 1 " in plan(requests)[1]
    assert "Replicas needed: 3 " in plan(requests, "--knee", "1")[1]


def test_goal_that_no_fleet_can_meet_names_the_prompts_that_never_fit(plan):
    status, out = plan(evenly(1, 5, prompt_tokens=50_000), "--share", "50%")
    assert status == 1
    assert "5 prompts exceed" in out


@pytest.mark.parametrize("offset_s", [0, 5])
def test_one_burst_gets_its_count_of_replicas_but_no_cliff(plan, offset_s, tmp_path):
    burst = [Request(str(n), offset_s, 512, 8) for n in range(20)]
    status, out = plan(burst)
    assert status == 0
    assert "Replicas needed: " in out and "no rate" in out and "their cliff" not in out
    with pytest.raises(UsageError, match="no rate"):
        plan(burst, "--plot", str(tmp_path / "plot.svg"))


@pytest.mark.parametrize("guess", [-3, 1, 6, 7, 8, 20, 99])
@pytest.mark.parametrize("last", [0, 1, 7, 20])
def test_a_search_finds_the_limit_from_any_guess(last, guess):
    assert last_true_near(lambda count: count <= last, 20, guess) == last
