from support.definitions import use_action, write_definition
from support.model_server import call_tool


def run_git_log(project, revisions):
    """Return the result of git_log for each of `revisions`."""
    write_definition(project, "actor", "reader", skills=["git"])
    write_definition(project, "action", "read", execution_actor="reader")
    use_action(project, "read", turns=[[call_tool("git_log", revision=revision) for revision in revisions]])
    return project.list_tool_results()[1 : 1 + len(revisions)]


def test_git_log_with_reserved_word_in_branch_name_succeeds(project):
    branches = ["logstash-upgrade", "feature/stash", "stash-fix", "HEADER-fix", "fix/cleveragents/rescue"]
    for branch in branches:
        project.run_git("branch", branch)
    for result in run_git_log(project, branches):
        assert "First commit" in result


def test_git_log_of_stash_or_rescue_ref_is_rejected(project):
    project.write_files({"app.py": "private\n"})
    project.run_git("stash")
    project.run_git("update-ref", "refs/cleveragents/rescue/plan/work", "stash")
    revisions = ["stash", "refs/stash", "stash@{0}", "stash^2", "stash~0", "STASH", "main-worktree/refs/stash"]
    revisions += ["refs/cleveragents/rescue/plan/work", "cleveragents/rescue/plan/work^0", ":/WIP|[", ":/WIP|\\"]
    for result in run_git_log(project, revisions):
        assert "is not a branch, tag or commit" in result
