"""The `stats` command."""

from support.cli_driver import write_file
from support.fixtures import forked_project  # noqa: F401
from support.plan_history import HistoryBuilder, format_plan_id
from support.terminal import run_in_terminal, strip_color


def test_stats_without_plans_has_no_rates(project):
    stats = project.run_json("stats")
    assert (stats["plans"], stats["success_rate"], stats["cost_usd"]["total"], stats["by_actor"]) == (0, None, None, [])
    assert project.run_cli("stats").stdout.startswith("No plans.")


def test_stats_reports_rates_cost_duration_and_failing_checks(project):
    history = HistoryBuilder(project)
    history.add_merged_plans(
        {"cost": 1, "models": ["openai/small"], "failures": {"pytest": 1, "lint": 1}},
        {"cost": 2, "models": ["openai/small", "openai/large"], "action": "local/tidy@2", "seconds": 0},
        {"cost": 6, "reverted": True, "processing_state": "cancelled", "seconds": 300},
        {"cost": 100, "parent": format_plan_id(1), "failures": {"lint": 9}},
    )
    history.add_plan_branches(
        *({"processing_state": state, "cost": 100} for state in ("queued", "processing", "paused"))
    )
    failed = {"processing_state": "errored", "cost": None, "failures": {"pytest": 3}}
    history.add_plan_branches(
        failed | {"action": "local/fix", "execution_actor": "local/coder"}, ref_prefix="refs/remotes/origin"
    )
    stats = project.run_json("stats")
    assert (stats["plans"], stats["finished"], stats["success_rate"], stats["revert_rate"]) == (7, 4, 0.5, 0.3333)
    assert stats["cost_usd"] == {"total": 9, "median": 2, "unknown": 1}
    assert stats["seconds"] == {"total": 420, "median": 60, "unknown": 1}
    assert [tuple(check.values()) for check in stats["failing_checks"]] == [("pytest", 4, 2), ("lint", 1, 1)]
    assert [(row["action"], row["plans"]) for row in stats["by_action"]] == [("local/tidy", 6), ("local/fix", 1)]
    assert [(row["model"], row["plans"]) for row in stats["by_model"]] == [("openai/small", 2), ("openai/large", 1)]
    coder = stats["by_actor"][1]
    assert (coder["actor"], coder["success_rate"], coder["cost_usd"]["total"]) == ("local/coder", 0, None)
    output = strip_color(run_in_terminal(project, "stats", columns=80)[1])
    assert "all 7 50% 33% $2.00 $9.00+ 60 s pytest" in " ".join(output.split())
    assert "only under PLANS: 3" in output
    assert "not in TOTAL: 1" in output


def test_stats_in_clone_counts_plan_revert_and_git_revert(project, tmp_path):
    def get_counts(checkout):
        stats = checkout.run_json("stats")
        return stats["plans"], stats["applied"], stats["reverted"]

    first_plan, second_plan = (project.run_plan(write_file(name, "1\n")) for name in ("one", "two"))
    project.apply_plan(first_plan)
    project.apply_plan(second_plan)
    assert get_counts(project) == (2, 2, 0)
    project.run_git("revert", "--no-edit", "--mainline", 1, "HEAD")
    revert_commit = project.run_git("rev-parse", "HEAD")
    project.run_json("plan", "revert", first_plan["id"])
    project.run_git("clone", "--single-branch", ".", tmp_path / "clone")
    assert get_counts(project) == get_counts(project.with_root(tmp_path / "clone")) == (2, 2, 2)
    project.run_git("revert", "--no-edit", revert_commit)
    assert get_counts(project) == (2, 2, 1)
