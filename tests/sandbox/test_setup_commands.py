import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import sample_projects

from cleveragents.core.errors import Error

SETUP_COMMAND = "mkdir -p vendor && cp requirements.txt vendor/ && echo $RANDOM$RANDOM > docs/stamp"


@pytest.fixture
def repo(repo):
    return sample_projects.commit_files(repo, {"requirements.txt": "one\n"})


def test_setup_with_same_manifests_runs_once(plan_factory, repo):
    first_plan, second_plan = plan_factory(repo, setup=SETUP_COMMAND), plan_factory(repo, setup=SETUP_COMMAND)
    assert (first_plan.notes, second_plan.notes) == ([f"Running setup: {SETUP_COMMAND}"], [])
    assert second_plan.get_output("cat vendor/requirements.txt docs/stamp") == first_plan.get_output(
        "echo one; cat docs/stamp"
    )
    assert all(map(second_plan.sandbox.is_provisioned_path, ("vendor/requirements.txt", "docs/stamp")))
    assert not second_plan.sandbox.is_provisioned_path("docs/page")
    assert not (repo / "vendor").exists()
    assert plan_factory(repo, setup=f"{SETUP_COMMAND}; true").notes


def test_setup_after_manifest_change_runs_again(plan_factory, repo):
    plan = plan_factory(repo, setup=SETUP_COMMAND)
    plan.commit_files({"README": "edited"})
    assert plan.get_output("echo two > requirements.txt; echo mine > notes; cat vendor/*") == "one"
    assert plan.get_output("cat vendor/*") == "two"
    assert not plan.sandbox.is_provisioned_path("notes")
    plan.commit_files({"requirements.txt": "one\n"})
    assert plan.run_check("cat vendor/*").output == "one\n"
    assert len(plan.notes) == 2


def test_check_after_setup_result_is_modified_uses_original(plan_factory, repo):
    plan = plan_factory(repo, setup=SETUP_COMMAND)
    plan.get_output("echo forged > vendor/requirements.txt")
    assert plan.run_check("cat vendor/*").output == "one\n"


def test_committed_file_overrides_setup_result(plan_factory, repo):
    plan = plan_factory(repo, setup=SETUP_COMMAND)
    (plan.worktree / "docs/stamp").write_text("committed")
    plan.run_git("add", "docs/stamp")
    assert plan.run_check("cat docs/stamp").output == "committed"
    assert not plan.sandbox.is_provisioned_path("docs/stamp")


def test_setup_has_network_but_cannot_write_outside(plan_factory, repo, tmp_path, confining_backend):
    with sample_projects.serve_directory(sample_projects.write_files(tmp_path / "site", {"file": "fetched"})) as url:
        fetch_command = f"""python3 -c 'import urllib.request as r; r.urlretrieve("{url}/file", "got")'"""
        assert plan_factory(repo, setup=f"touch {tmp_path}/escaped; {fetch_command}").get_output("cat got") == "fetched"
    assert not (tmp_path / "escaped").exists()


def test_setup_failure_reports_output_and_is_not_cached(plan_factory, repo):
    for _ in range(2):
        with pytest.raises(Error, match=r"exit code 3:\nno such package"):
            plan_factory(repo, setup="mkdir vendor; echo no such package; exit 3")


def test_setup_in_concurrent_plans_runs_once(plan_factory, repo):
    with ThreadPoolExecutor() as pool:
        plans = list(pool.map(lambda _: plan_factory(repo, setup=f"sleep 0.3; {SETUP_COMMAND}"), range(4)))
    assert len({plan.get_output("cat docs/stamp") for plan in plans}) == 1
    assert sum(note.startswith("Running") for plan in plans for note in plan.notes) == 1


def test_setup_prunes_unused_results(plan_factory, repo):
    store = plan_factory(repo, setup="echo old > made").layout.cache / "dependencies"
    for path in store.iterdir():
        os.utime(path, (0, 0))
    plan_factory(repo, setup="echo new > made")
    assert [path.read_text() for path in store.glob("*/made")] == ["new\n"]
    assert plan_factory(repo, setup="echo old > made").get_output("cat made") == "old"
