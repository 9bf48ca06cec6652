"""Cost and duration estimates, and actor selection, from the plan history."""

import shutil

import pytest
from support.cli_driver import report_done, submit_strategy, write_file
from support.fixtures import forked_project  # noqa: F401
from support.plan_history import HistoryBuilder, encode_commit, format_plan_id, format_plan_name, run_fast_import

from cleveragents.git.repo import Repo
from cleveragents.plans.history.estimate import estimate_plan
from cleveragents.plans.history.ranking import select_best_actor
from cleveragents.plans.history.reverts import MAX_RECENT_COMMITS
from cleveragents.plans.store.plan_store import PlanStore

LARGE_ACTOR = {"execution_actor": "openai/large"}
FAILED = {"processing_state": "errored"}


@pytest.fixture
def history(project):
    return HistoryBuilder(project)


def estimate_new_plan(history, **fields):
    history.add_plan_branches({"processing_state": "processing", **fields})
    return estimate_plan(PlanStore(Repo(history.project.root)).load_plan(format_plan_name(history.count)))


def select_actor(history, *candidates):
    return select_best_actor(Repo(history.project.root), "local/tidy", list(candidates))


def test_estimate_ignores_other_actions_unfinished_plans_and_subplans(history):
    assert estimate_new_plan(history).startswith("no history")
    history.add_merged_plans({"action": "local/other"}, {"parent": format_plan_id(2)})
    history.add_plan_branches(
        {"processing_state": "paused"}, {"processing_state": "cancelled", "seconds": 0, "cost": 0}
    )
    assert estimate_new_plan(history).startswith("no history")


def test_estimate_uses_merged_local_and_fetched_plans(history):
    history.add_merged_plans({"cost": 0.1, "seconds": 30, "action": "local/tidy@2"})
    history.add_plan_branches({"cost": 0.2, "seconds": 60})
    history.add_plan_branches({"cost": 0.9, "seconds": 600}, ref_prefix="refs/remotes/origin")
    assert estimate_new_plan(history) == (
        "about $0.20 ($0.10 to $0.90) and about 60 s (30 s to 10 min), "
        "based on 3 past plans of local/tidy by openai/small."
    )


def test_estimate_filters_by_actor_then_goal(history):
    history.add_merged_plans(
        *[{"cost": 1}] * 9, *[LARGE_ACTOR | {"cost": 5}] * 4, *[LARGE_ACTOR | {"cost": 9, "title": "Bump the SDK"}] * 3
    )
    assert estimate_new_plan(history, **LARGE_ACTOR).startswith("about $5.00 ($5.00 to $9.00)")
    similar_estimate = estimate_new_plan(history, title="Bump the SDK again", **LARGE_ACTOR)
    assert similar_estimate.startswith("about $9.00 and")
    assert similar_estimate.endswith("by openai/large with a similar goal.")
    assert estimate_new_plan(history, execution_actor="openai/new").endswith(
        "16 past plans of local/tidy by other actors."
    )


def test_estimate_does_not_count_unknown_cost_as_zero(history):
    history.add_merged_plans({"cost": None}, {"cost": None})
    assert estimate_new_plan(history).startswith("an unknown cost and about 60 s")
    history.add_merged_plans({"cost": 2})
    assert estimate_new_plan(history).startswith("about $2.00 (known for 1) and")


def test_estimate_with_or_without_index_uses_latest_plans(history):
    history.add_merged_plans(*[{"cost": 50}] * 5, *[{"cost": 1}] * 30)
    estimate = estimate_new_plan(history)
    assert estimate.startswith("about $1.00 and about 60 s, based on 30 past plans")
    assert estimate_new_plan(history) == estimate
    shutil.rmtree(history.project.root / ".git/cleveragents/cache")
    assert estimate_new_plan(history) == estimate


def test_select_actor_prefers_many_successes_to_single_success(history):
    history.add_merged_plans(LARGE_ACTOR, *[{}] * 8, {"reverted": True, "processing_state": "cancelled"})
    history.add_plan_branches(FAILED, {"processing_state": "queued"})
    assert select_actor(history, "openai/large", "openai/small") == (
        "openai/small",
        "openai/small has the best record on local/tidy: openai/small succeeded in 8 of 10, at about $0.25 each; "
        "openai/large succeeded in 1 of 1, at about $0.25 each.",
    )


def test_select_actor_on_tie_uses_cost_then_order(history):
    assert select_actor(history, "b", "a")[0] == "b"
    history.add_merged_plans(
        *(
            {"execution_actor": f"local/{actor_name}", "cost": cost}
            for actor_name, cost in zip("abcd", (2, 1, 1, None), strict=True)
        )
    )
    actor_name, reason = select_actor(history, "d", "a", "b")
    assert actor_name == "b"
    assert "cheapest" in reason
    actor_name, reason = select_actor(history, "c", "b")
    assert actor_name == "c"
    assert "first listed" in reason


def test_select_actor_when_others_fail_picks_untried_actor(history):
    history.add_plan_branches(FAILED, FAILED, ref_prefix="refs/remotes/origin")
    actor_name, reason = select_actor(history, "openai/small", "openai/large")
    assert actor_name == "openai/large"
    assert "succeeded in 0 of 2" in reason


def test_run_after_cancelled_plan_updates_actor_and_estimate(project):
    action = "name: tidy\ndescription: Tidy\ndefinition_of_done: Tidy\nexecution_actor: [openai/one, openai/two]\n"
    project.commit_files({".cleveragents/actions/tidy.yaml": action})

    def run_action():
        project.server.queue_turns(submit_strategy(), write_file("new", "1\n"), report_done())
        return project.run_json("plan", "use", "tidy", "--check", "true")

    first_plan = run_action()
    assert first_plan["execution_actor"] == "openai/one"
    assert first_plan["estimate"].startswith("no history")
    project.run_json("plan", "cancel", first_plan["id"])
    second_plan = run_action()
    assert second_plan["execution_actor"] == "openai/two"
    assert "1 past plan of local/tidy by other" in second_plan["estimate"]
    assert [row["success_rate"] for row in project.run_json("stats")["by_model"]] == [0, 1]


def test_select_actor_counts_git_revert_until_it_is_reverted(project, history):
    history.add_merged_plans({"cost": 3})
    project.run_git("revert", "--no-edit", "HEAD")
    actor_name, reason = select_actor(history, "openai/small", "openai/large")
    assert actor_name == "openai/large"
    assert "succeeded in 0 of 1" in reason
    assert estimate_new_plan(history).startswith("about $3.00")
    project.run_git("revert", "--no-edit", "HEAD")
    assert "openai/small succeeded in 1 of 1" in select_actor(history, "openai/small", "openai/large")[1]


def test_old_git_revert_is_counted_only_by_stats(project, history):
    history.add_merged_plans({})
    project.run_git("revert", "--no-edit", "HEAD")
    first_commit = encode_commit("refs/heads/main", "Later", {}, project.run_git("rev-parse", "HEAD"))
    run_fast_import(
        project.root, [first_commit, *[encode_commit("refs/heads/main", "Later", {})] * (MAX_RECENT_COMMITS - 2)]
    )
    assert select_actor(history, "openai/small", "openai/large")[0] == "openai/large"
    project.commit_files({"more": ""})
    assert select_actor(history, "openai/small", "openai/large")[0] == "openai/small"
    assert project.run_json("stats")["reverted"] == 1
