"""One chat turn: a user message and the answer to it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from cleveragents.agent import prompts
from cleveragents.agent.context import AgentContext
from cleveragents.agent.instructions import InstructionFiles
from cleveragents.agent.limits import RunLimits
from cleveragents.agent.loop import ModelAgent
from cleveragents.agent.prompts import TaskSpec
from cleveragents.core import signals
from cleveragents.core.errors import EXIT_USAGE, EXIT_WAITING, Error
from cleveragents.core.event_types import Event
from cleveragents.core.events import EventBus, Listener
from cleveragents.git.objects import get_code_tree
from cleveragents.git.repo import Repo
from cleveragents.git.uncommitted import commit_uncommitted_work
from cleveragents.plans.local.options import MAX_TEXT_BYTES, PlanOptions
from cleveragents.services.chat import changes, chat_agent
from cleveragents.services.chat.changes import ChangeRequest
from cleveragents.services.chat.chat_agent import ChatActor, ChatConversation
from cleveragents.services.chat.store import ChatSession
from cleveragents.services.creation import branch
from cleveragents.services.creation.goal import sanitize_text
from cleveragents.services.plan_context import UserInterface
from cleveragents.services.workspace_factory import WorkspaceFactory
from cleveragents.tools.permissions.allowances import Allowances
from cleveragents.tools.permissions.approvals import ApprovalAnswer
from cleveragents.tools.text import truncate_middle
from cleveragents.tools.workspace import AccessMode, SandboxSettings

NON_INTERACTIVE_DENIAL = ApprovalAnswer(approved=False, reason="(The session is non-interactive. Do without it.)")
CHAT_ERROR_HINTS = {  # these replace the hints that refer to a plan
    "bound_reached": "Send another message to continue with the limits reset. The plan.max_* settings define them.",
    "stuck": "Rephrase the message, or choose another model.",
    "too_long": "Send a shorter message, or choose a model with a larger window.",
}


@dataclass
class ChatTurn:
    """Forwards events to `listener`, and records the state that the journal does not store."""

    listener: Listener
    text: str = ""  # the whole answer, once there is one
    change_requests: list[ChangeRequest] = field(default_factory=list)  # not yet sent to a plan
    streamed_text: str = ""  # of a reply that has not ended
    _is_compacting: bool = False

    def handle_event(self, event: Event) -> None:
        match event["type"]:
            case "compacting" | "conversation":
                self._is_compacting = event["type"] == "compacting"
            case "text" if self._is_compacting:
                return
            case "text":
                self.streamed_text += event["text"]
            case "reply" | "retry":
                self.streamed_text = ""
            case "tool_result" if "change" in event["data"]:
                self.change_requests.append(ChangeRequest(**event["data"]["change"]))
        self.listener(event)


def send_message(chat: ChatSession, text: str, ui: UserInterface) -> ChatTurn:
    turn = ChatTurn(ui.on_event)
    with chat.lock_journal(turn.handle_event) as events:
        actor = chat_agent.resolve_chat_actor(chat.repo, chat.transcript.actor)
        if not (text := sanitize_text(text)) or len(text) > MAX_TEXT_BYTES:
            problem = f"over {MAX_TEXT_BYTES // 1024} KiB" if text else "empty"
            hint = "Save the long part as a file in the repo, and name it." if text else "Say something."
            raise Error("bad_message", f"The message is {problem}.", hint, EXIT_USAGE)
        chat.approvals.events = events
        chat.approvals.prompt_user = ui.choose or (lambda question, topic: NON_INTERACTIVE_DENIAL)
        with _open_agent_context(chat, actor, events) as context:
            conversation = chat_agent.create_conversation(actor, context)
            _add_user_message(chat, conversation, actor, text)
            with _mask_reply(chat, actor, events):
                with _handle_interruption(turn, events, actor.config["plan.max_time"]):
                    ModelAgent(conversation).run_once()
                turn.text = chat.transcript.messages[-1]["text"]
    return turn


def _add_user_message(chat: ChatSession, conversation: ChatConversation, actor: ChatActor, text: str) -> None:
    """Add `text` to `conversation`, after any file changes, plan status and interruption since the last turn."""
    transcript, workspace = chat.transcript, conversation.context.workspace
    tree, plan = workspace.code_tree, changes.describe_current_plan(chat)
    old_tree = transcript.last_prompt.get("tree", tree)
    conversation.cancel_pending_calls()
    is_restarted = conversation.restart_if_stale(transcript.messages, actor.definition.memory)
    # Ignore a failure, because an imported session lacks the earlier snapshot.
    git = workspace.worktree.repo.git
    paths = git.read_fields("diff-tree", "-r", "-z", "--name-only", old_tree, tree, ok_codes=None)
    unfinished = ""
    if not transcript.is_answered and not is_restarted:
        last_message = transcript.messages[-1]
        partial_reply = last_message["text"][-1000:] if last_message["role"] == "assistant" else ""
        unfinished = f"The user saw it up to: {partial_reply}" if partial_reply else "The user saw none of it."
    changed = "" if is_restarted else truncate_middle(prompts.format_bullets(paths), 2000)
    plan_update = plan if is_restarted or plan != transcript.last_prompt.get("plan") else ""
    prompt = prompts.render_prompt("chat_message", unfinished=unfinished, changed=changed, plan=plan_update, text=text)
    with signals.defer_signals():  # the SDK is imported here, and the process outlives a Ctrl-C
        if not chat.is_stored:
            chat.emit_settings(conversation.context.events)
        conversation.add_prompt(prompt, said=text, tree=tree, plan=plan)
        conversation.context.task.goal = text


@contextmanager
def _mask_reply(chat: ChatSession, actor: ChatActor, events: EventBus) -> Iterator[None]:
    """On exit, replace each value of a definition's `${VAR}` in the answer with its name, since it may be exported."""
    try:
        yield
    finally:
        last_message = chat.transcript.messages[-1]
        answer = {"text": last_message["text"], "calls": last_message["calls"]}
        if last_message["role"] == "assistant" and (masked := actor.definitions.mask_variables(answer)) != answer:
            events.emit_event("masked", answer=masked)


@contextmanager
def _handle_interruption(turn: ChatTurn, events: EventBus, timeout_seconds: float) -> Iterator[None]:
    try:
        with signals.enforce_timeout(timeout_seconds):
            yield
    except (Error, signals.SignalInterrupt) as error:
        with suppress(OSError):  # report the original error instead
            events.emit_event("cut_short", text=turn.streamed_text)
        if isinstance(error, Error):
            error.next_action = CHAT_ERROR_HINTS.get(error.code, error.next_action)
        elif error.signal_number == signals.TIMEOUT_SIGNAL:
            message = f"Time limit reached (`plan.max_time` = {timeout_seconds:g} s)."
            raise Error("bound_reached", message, CHAT_ERROR_HINTS["bound_reached"], EXIT_WAITING) from None
        raise


@contextmanager
def _open_agent_context(chat: ChatSession, actor: ChatActor, events: EventBus) -> Iterator[AgentContext]:
    """Yield a read-only context on a snapshot of the checkout, which no ref points to."""
    repo, state = chat.repo.with_private_objects(chat.objects_directory), chat.transcript.agent_state
    head, definitions = branch.resolve_base(repo, PlanOptions()), actor.definitions
    settings = SandboxSettings.from_config(actor.config, [entry.definition for entry in definitions.pinned.values()])
    factory = WorkspaceFactory(
        repo, chat.id, head, head, settings, Allowances(), chat.approvals, definitions, lambda _: None
    )
    with _snapshot_checkout(repo, head) as commit, factory.open_workspace(commit, AccessMode.READ_ONLY) as workspace:
        yield AgentContext(
            workspace,
            state,
            events,
            TaskSpec("", "", directory=repo.relative_cwd, prompt_name="answer"),
            RunLimits.from_config(actor.config, state.priced_cost_usd),
            InstructionFiles(repo.objects, repo.objects.get_tree_id(commit)),
            get_code_tree(repo.objects, repo.objects.get_tree_id(head)),
        )


@contextmanager
def _snapshot_checkout(repo: Repo, head: str) -> Iterator[str]:
    """Yield a commit of the checkout. Only its trees outlive the block, to tell the next turn which files changed."""
    commit, snapshot = commit_uncommitted_work(repo.git, repo, head)
    try:
        yield commit
    finally:
        for change in repo.objects.diff_trees(repo.objects.get_tree_id(head), snapshot.tree):
            if change.new:
                repo.objects.remove_loose_object(change.new.id)
