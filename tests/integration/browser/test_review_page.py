"""The review page, in Chromium."""

import re

import pytest
from playwright.sync_api import expect
from support.cli_driver import report_done, run_command, submit_strategy, write_file
from support.definitions import define_write_action, write_definition
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool
from support.plan_history import HistoryBuilder

expect.set_options(timeout=60_000)
EDIT_APP = write_file("app.py", "VALUE = 1\nOTHER = 'two'\n")


def open_plan(page, plan, tab=None):
    page.locator(f"a.row[href$='{plan['id']}']").click()
    expect(page.locator(".plan-header code").first).to_have_text(plan["id"][-6:].lower())
    if tab:
        page.get_by_role("navigation", name="Views").get_by_role("link", name=tab).click()


def get_button(scope, name):
    return scope.get_by_role("button", name=name, exact=True).first


def expect_state(page, label):
    expect(page.locator(".plan-header .pill")).to_have_text(label)


def test_sign_in_leaves_no_secret_in_url_or_cookies(browser, page, server):
    assert page.url == f"{server.url}/"
    assert not page.context.cookies()
    page.goto(server.link)
    expect(page.get_by_role("heading", name="Nothing needs you")).to_be_visible()
    with browser.new_context() as other_context:
        unauthenticated_page = other_context.new_page()
        unauthenticated_page.goto(server.link)
        for token, expected_text in (("wrong", "The token is missing or wrong."), (server.token, "Nothing needs you")):
            unauthenticated_page.get_by_label("Token").fill(token)
            unauthenticated_page.keyboard.press("Enter")
            expect(unauthenticated_page.get_by_text(expected_text)).to_be_visible()
        assert unauthenticated_page.url == f"{server.url}/"


def test_keyboard_only_review_starts_comments_on_and_applies_plan(project, model, page, turn_gate):
    keyboard = page.keyboard
    model.queue_turns(submit_strategy(), turn_gate(EDIT_APP), report_done("It is one now."))
    keyboard.press("s")
    keyboard.type("Change the value")
    keyboard.press("Tab")
    keyboard.type("grep -q 1 app.py")
    keyboard.press("Control+Enter")
    expect(page.get_by_role("region", name="In progress")).to_contain_text("Change the value")
    expect(page.get_by_role("log")).to_contain_text("submit_strategy")
    turn_gate.release()
    expect(page.get_by_role("log")).to_contain_text("grep -q 1 app.py passed")
    expect(page.get_by_role("region", name="Needs you")).to_contain_text("Ready to review")
    expect(page.locator(".overview")).to_contain_text(re.compile("It is one now.*passed.*Merges cleanly.*tokens in"))

    keyboard.press("1")
    expect(page.locator(".line.added .string")).to_have_text("'two'")
    for key in ("n", "ArrowDown", "ArrowDown", "ArrowDown", "c"):
        keyboard.press(key)
    model.queue_turns(write_file("app.py", "VALUE = 1\n"), report_done())
    keyboard.type("Drop this line")
    keyboard.press("Control+Enter")
    expect(page.locator(".line.added")).to_have_text(["VALUE = 1"])
    assert any(
        "On app.py:2:\n\n> OTHER = 'two'\n\nDrop this line" in message["text"]
        for message in model.requests[-1].messages
    )

    expect_state(page, "Ready to review")
    keyboard.press("a")
    keyboard.press("Enter")
    expect(page.get_by_role("region", name="Done")).to_contain_text("Applied")
    assert project.read_file("app.py") == "VALUE = 1\n"


def test_apply_requires_flag_confirmation_and_current_revision(project, page):
    project.commit_files({"test_app.py": "assert False\n"})
    plan = project.run_plan(write_file("test_app.py", "assert True\n"))
    open_plan(page, plan)
    expect(page.locator(".file summary")).to_contain_text("flagged")
    project.open_worktree(plan).commit_files({"unread.py": "unread\n"})
    expect(page.get_by_text("The code has changed since you opened this plan.")).to_be_visible()
    dialog = page.get_by_role("dialog")
    get_button(page, "Apply").click()
    get_button(dialog, "Apply").click()
    expect(dialog.get_by_label("I have reviewed")).to_be_focused()
    dialog.get_by_label("I have reviewed").check()
    get_button(dialog, "Apply").click()
    expect(dialog.get_by_role("alert")).to_contain_text("has changed since you read it")
    assert project.read_file("test_app.py") == "assert False\n"

    page.keyboard.press("Escape")
    get_button(page, "Show the new changes").click()
    expect(page.locator(".path")).to_have_text(["test_app.py", "unread.py"])
    get_button(page, "Apply").click()
    dialog.get_by_label("I have reviewed").check()
    get_button(dialog, "Apply").click()
    expect_state(page, "Applied")
    assert project.read_file("unread.py") == "unread\n"


def test_apply_with_conflict_shows_it_before_and_after(project, page):
    plan = project.run_plan(EDIT_APP)
    project.commit_files({"app.py": "VALUE = 2\n"})
    open_plan(page, plan)
    expect(page.locator(".overview")).to_contain_text("Conflicts with main in app.py")
    get_button(page, "Apply").click()
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("app.py")
    page.keyboard.press("Escape")
    expect_state(page, "Has conflicts")
    expect(page.locator(".notice.failure")).to_contain_text("cleveragents plan path")
    get_button(page, "Show the new changes").click()
    expect(page.get_by_text("<<<<<<< main")).to_be_visible()
    assert project.read_file("app.py") == "VALUE = 2\n"


def test_approve_deny_answer_and_cancel_update_plan(project, model, page):
    write_definition(project, "action", "job", ask={"tools": ["run_command"]})
    model.queue_turns(
        submit_strategy(),
        run_command("touch one"),
        run_command("touch two"),
        call_tool("report", status="blocked", summary="Which?"),
    )
    open_plan(page, plan := project.run_json("plan", "use", "job", exit_code=3))
    expect(page.locator(".notice pre")).to_contain_text("touch one")
    get_button(page, "Approve").click()
    expect(page.locator(".notice pre")).to_contain_text("touch two")
    page.get_by_label("Denial reason").fill("One is enough")
    page.keyboard.press("Enter")
    page.get_by_label("Your answer").fill("The first")
    assert "One is enough" in project.list_tool_results()[2]
    model.queue_turns(report_done(), report_done())
    get_button(page, "Answer").click()
    expect_state(page, "Ready to review")
    get_button(page, "Cancel plan").click()
    page.get_by_label("Cancellation reason").fill("Not needed")
    page.keyboard.press("Enter")
    expect_state(page, "Cancelled")
    record = project.read_record(plan)
    assert (record["reason"], record["guidance"]) == ("Not needed", ["The first"])
    assert project.list_files(plan["branch"]) == ["README.md", "app.py", "one"]


def test_draft_comments_survive_navigation_and_are_sent_together(project, model, page):
    open_plan(page, plan := project.run_plan(EDIT_APP))
    for line, text in ((".removed", "Keep the old"), (".added", "Name it better")):
        page.locator(f".line{line} .number").first.click()
        page.keyboard.type(text)
        get_button(page, "Save draft").click()
    page.locator(".brand").click()
    open_plan(page, plan)
    expect(page.locator(".draft p")).to_have_text(["Keep the old", "Name it better"])
    model.queue_turns(report_done(), report_done())
    get_button(page, "Send to the agent").click()
    get_button(page, "Send").click()
    expect(page.locator(".overview")).to_contain_text(
        re.compile("a line that you removed.*Keep the old.*Name it better", re.DOTALL)
    )
    expect(page.locator(".draft, .draft-bar button")).to_have_count(0)
    expect_state(page, "Ready to review")


def test_unsaved_comment_survives_file_change(project, model, server, page, turn_gate):
    model.queue_turns(
        submit_strategy(), EDIT_APP, turn_gate(write_file("app.py", "LATER = 1\n")), report_done(), report_done()
    )
    open_plan(page, server.post("/plans", 201, goal="Change the value"), "Changes")
    page.locator(".line.added .number").first.click()
    page.keyboard.type("Half a thought")
    turn_gate.release()
    expect(page.locator(".line.added")).to_have_text(["LATER = 1"])
    expect_state(page, "Ready to review")
    get_button(page, "Send to the agent").click()
    expect(page.get_by_role("dialog")).to_contain_text("app.py:1 Half a thought")


def test_read_only_plan_is_listed_as_done_and_shows_output(project, page):
    HistoryBuilder(project).add_plan_branches(
        {"read_only": True, "summary": "Read it.", "output": {"findings": ["Slow query"]}}
    )
    page.get_by_role("region", name="Done").get_by_role("link").click()
    expect(page.locator(".overview pre")).to_contain_text("Slow query")
    expect(page.get_by_text("No trace is available")).to_be_visible()


def test_correct_decision_updates_decisions_changes_and_trace(project, model, page):
    decision_call = call_tool(
        "record_decision", question="Where?", chosen="A new file", alternatives=["In app.py"], confidence=0.5
    )
    open_plan(page, project.run_plan(EDIT_APP, decision_call, write_file("new.py", "new\n")), "Commits")
    expect(page.locator(".commit").last).to_contain_text(re.compile(r"Step 4.*write_file.*Where\?A new file.*new\.py"))
    expect(page.locator(".commit")).to_have_count(2)
    page.keyboard.press("3")
    card = page.locator(".tree .tree .decision", has_text="Where?")
    expect(card).to_contain_text(re.compile("50% confidence.*Not chosen: In app.py"))
    card.get_by_role("button").click()
    expect(page.get_by_role("dialog")).to_contain_text("This undoes 1 commit and 1 decision")
    model.queue_turns(report_done(), report_done())
    page.get_by_label("What it should do instead").fill("No new file")
    get_button(page, "Correct and resume").click()
    expect(page.locator(".decision").last).to_contain_text("No new file")
    expect(card).to_have_count(0)
    page.get_by_label("Show corrected decisions").check()
    expect(card).to_contain_text("corrected")
    page.get_by_role("link", name="Changes").click()
    expect(page.locator(".path")).to_have_text(["app.py"])
    page.get_by_role("link", name="Trace").click()
    expect(page.locator(".event.undone", has_text="write_file")).to_contain_text("new.py")
    expect_state(page, "Ready to review")


def test_attempts_and_subplans_tabs_render_plans_in_columns(project, page):
    define_write_action(project)
    subplans = [{"name": name, "action": "write", "args": {"path": name}} for name in ("one", "two")]
    arguments = [{"name": "path", "default": "own"}]
    write_definition(
        project, "action", "both", execution_actor="write", arguments=arguments, subplans={"plans": subplans}
    )
    for args, tab, expected_paths in (
        (["write", "--attempts", "2"], "Attempts", ["new.txt", "new.txt"]),
        (["both"], "Subplans", ["one", "two"]),
    ):
        open_plan(page, project.run_json("plan", "use", *args), tab)
        expect(page.locator(".column .path")).to_have_text(expected_paths)
        left, right = (column.bounding_box() for column in page.locator(".column").all())
        assert left["y"] == right["y"]
        assert left["x"] < right["x"]
    expect(page.locator("a.row")).to_have_count(3)


def test_markup_from_repo_or_model_renders_as_text(project, page):
    markup = "<img src=x onerror=alert(1)><script>alert(1)<!-- \u202e"
    decision_call = call_tool(
        "record_decision", question=markup, chosen=markup, alternatives=[markup], rationale=markup
    )
    turns = ([markup, decision_call], write_file(f"{markup}.html", markup), report_done(markup))
    project.server.queue_turns(submit_strategy(), *turns)
    open_plan(page, project.run_json("run", markup, "--check", f"true '{markup}'"))
    escaped_markup = markup.replace("\u202e", "\u2039U+202E\u203a")
    for tab, selector in (("1", ".line"), ("2", ".decision-link"), ("3", ".decision"), ("4", ".event")):
        page.keyboard.press(tab)
        expect(page.locator(selector, has_text=escaped_markup).first).to_be_visible()
        expect(page.locator("main img, main script, a.row img")).to_have_count(0)
        assert "\u202e" not in page.content()
    with pytest.raises(Exception, match="TrustedHTML"), page.context.new_page() as other_page:
        other_page.goto(page.url)
        other_page.evaluate("document.body.innerHTML = '<b>'")


def test_long_plan_and_file_lists_render_lazily(project, page):
    history = HistoryBuilder(project)
    history.add_plan_branches({"title": "Wide"}, files={f"file{number:03}.py": b"x = 1\n" for number in range(300)})
    history.add_plan_branches(*[{}] * 150, {"processing_state": "errored", "title": "Broken"})
    needs_action_group = page.get_by_role("region", name="Needs you")
    expect(needs_action_group.locator(".count")).to_have_text("152")
    expect(needs_action_group.locator(".row")).to_have_count(100)
    page.keyboard.press("j")
    expect(page.locator("main h1")).to_have_text("Broken")
    page.keyboard.press("/")
    page.keyboard.type("wide")
    page.keyboard.press("Enter")
    expect(page.locator(".toolbar")).to_contain_text("300 files")
    rendered_count = page.locator(".file").count()
    assert rendered_count < 100
    page.locator("main .more").scroll_into_view_if_needed()
    expect(page.locator(".file").nth(rendered_count)).to_be_attached()
    page.get_by_label("Filter files").fill("299")
    expect(page.locator(".file")).to_have_text([re.compile("file299.py.*x = 1")])


def test_long_diff_is_highlighted_and_expands_to_whole_file(project, page):
    lines = [f"name_{number} = 'old'\n" for number in range(2000)]
    project.commit_files({"long.py": "".join(lines)})
    HistoryBuilder(project).add_plan_branches(
        {}, files={"long.py": "".join([*lines[:1500], "x = 'new'\n" * 500]).encode()}
    )
    page.locator("a.row").click()
    expect(page.locator(".line.added .string")).to_have_count(500)
    get_button(page, "Whole file").click()
    expect(page.locator(".line")).to_have_count(2500)
    page.locator(".line").last.scroll_into_view_if_needed()
    expect(get_button(page.locator(".tab-bar"), "Apply")).to_be_in_viewport()


def test_page_adapts_to_color_scheme_and_narrow_viewport(project, page):
    def get_brightness():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert get_brightness() > 200
    page.emulate_media(color_scheme="dark")
    assert get_brightness() < 50
    page.keyboard.press("t")
    page.reload()
    assert get_brightness() > 200

    page.set_viewport_size({"width": 390, "height": 800})
    open_plan(page, project.run_plan(write_file("app.py", "x" * 300), goal="y" * 300))
    expect(page.locator(".line.added")).to_be_visible()
    assert page.locator("main").evaluate("main => main.scrollWidth <= innerWidth")
    page.get_by_role("link", name="← Plans").click()
    page.locator("a.row").click()
    expect(page.locator(".line.added")).to_be_visible()
    page.keyboard.press("/")
    expect(page.get_by_label("Filter plans")).to_be_focused()


def test_trace_after_reconnect_resumes_without_duplicates(project, model, server, page, turn_gate):
    model.queue_turns(submit_strategy(), turn_gate(EDIT_APP), report_done(), report_done())
    open_plan(page, plan := server.post("/plans", 201, goal="Change the value"))
    expect(page.get_by_role("log")).to_contain_text("submit_strategy")
    set_hidden_script = "hidden => { Object.defineProperty(document, 'hidden', {value: hidden, configurable: true}); "
    set_hidden_script += "document.dispatchEvent(new Event('visibilitychange')); }"
    page.evaluate(set_hidden_script, True)
    turn_gate.release()
    server.wait_until_stopped(plan)
    expect(page.get_by_role("log")).not_to_contain_text("write_file")
    page.evaluate(set_hidden_script, False)
    expect_state(page, "Ready to review")
    expect(page.locator(".event .event-type", has_text="_")).to_have_text(["submit_strategy", "write_file"])
    server.process.kill()
    expect(page.locator("#offline")).to_be_visible()


def test_ctrl_enter_on_deny_or_dismiss_button_does_not_confirm(project, model, server, page):
    write_definition(project, "action", "job", ask={"tools": ["run_command"]})
    model.queue_turns(submit_strategy(), run_command("touch one"), EDIT_APP, report_done(), report_done())
    open_plan(page, plan := project.run_json("plan", "use", "job", exit_code=3))
    posted_actions = []

    def record_post(request):
        if request.method == "POST":
            posted_actions.append(request.url.rpartition("/")[2])

    page.on("request", record_post)
    get_button(page, "Deny").press("Control+Enter")
    page.keyboard.press("Enter")
    expect_state(page, "Ready to review")
    get_button(page, "Apply").click()
    get_button(page, "Not now").press("Control+Enter")
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert server.wait_until_stopped(plan)["needs"] == "review"
    assert posted_actions == ["deny"]


def test_malformed_arguments_and_invisible_characters_are_displayed(project, page):
    malformed_call = call_tool("run_command", command={"toString": 1})
    open_plan(page, project.run_plan(malformed_call, write_file("app.py", "a\u3164\u2028\U000e0041\n")))
    expect(page.locator(".line.added")).to_have_text("a\u2039U+3164\u203a\u2039U+2028\u203a\u2039U+E0041\u203a")
    page.keyboard.press("4")
    expect(page.get_by_role("log")).to_contain_text(re.compile('{"toString":1}.*write_file'))


def test_corrupt_plan_is_removed_from_inbox_and_shows_error(project, page):
    open_plan(page, plan := project.run_plan(EDIT_APP))
    expect(page.locator(".overview")).to_contain_text("Merges cleanly")
    project.open_worktree(plan).commit_files({plan["file"]: "{{{"})
    expect(page.locator("a.row")).to_have_count(0)
    expect(page.get_by_role("alert")).to_contain_text(plan["file"])
