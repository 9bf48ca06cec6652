"""A snapshot of the repo's plans: those with a branch, and merged ones whose record is in HEAD."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from itertools import chain, islice

from cleveragents.core.cache import load_or_compute
from cleveragents.core.constants import BRANCH_PREFIX, SHORT_ID_LENGTH
from cleveragents.core.errors import EXIT_FAILED, EXIT_USAGE, Error, NoSuchPlanError, PlanCommand
from cleveragents.git.repo import Repo
from cleveragents.plans import changeset, record
from cleveragents.plans.plan import Plan, get_record_path
from cleveragents.plans.record import get_index_path
from cleveragents.plans.store.merged_plans import PLAN_NAME_REGEX, MergedPlanIndex, is_name_match
from cleveragents.plans.store.reader import BULK_PARSE_THRESHOLD, PRELOAD_THRESHOLD, RecordReader
lazy from cleveragents.plans.local.waivers import load_local_waivers

BROKEN_REF_PATTERN = re.compile(rf"ignoring broken ref refs/heads/{BRANCH_PREFIX}(\S+)")
IN_PROGRESS_PATTERN = re.compile(r"\n(State: \w+/(queued|processing)\n|Tool: )")


class PlanStore:
    def __init__(self, repo: Repo) -> None:
        self.repo = repo
        self.load_errors: dict[str, Error] = {}
        self._resolve_ref, self._get_current_branch = cache(repo.resolve_commit), cache(repo.get_current_branch)
        self._tips: dict[str, str] = {}
        self._upstreams: dict[str, str] = {}
        self.remote_tips: dict[str, str] = {}  # the tip that a remote has for each plan
        self._reader = RecordReader(repo)
        self._targets_in_progress: set[str] = set()  # `--into` can make two plans target each other
        self._cached_records: dict[str, tuple[str, str]] = {}  # "NAME TIP" -> (blob id, record as JSON)
        self._head = None
        ref_format = "--format=%(objectname) %(refname) %(upstream) %(HEAD)"
        listing = repo.git.run_command("for-each-ref", ref_format, "refs/heads", f"refs/remotes/*/{BRANCH_PREFIX}*")
        for name in BROKEN_REF_PATTERN.findall(os.fsdecode(listing.stderr)):
            message = f"The ref of the branch {BRANCH_PREFIX}{name} is damaged."
            self.load_errors[name] = Error("damaged_state", message, "`cleveragents doctor` shows how to repair it.")
        for row in filter(None, os.fsdecode(listing.stdout).split("\n")):
            tip, ref, upstream, head_marker = row.split(" ", 3)
            if ref.startswith("refs/heads/"):
                branch = ref.removeprefix("refs/heads/")
                self._tips[branch], self._upstreams[branch] = tip, upstream
                self._head = tip if head_marker == "*" else self._head
            elif PLAN_NAME_REGEX.fullmatch(name := ref.rpartition("/")[2]):
                self.remote_tips[name] = tip
        names = (branch.removeprefix(BRANCH_PREFIX) for branch in self._tips if branch.startswith(BRANCH_PREFIX))
        self.local_names = [name for name in names if PLAN_NAME_REGEX.fullmatch(name)]
        self.merged = MergedPlanIndex(repo, self._reader, lambda: self.head, self.local_names)

    @cached_property
    def head(self) -> str | None:
        return self._head or self._resolve_ref("HEAD")

    @cached_property
    def names_with_branch(self) -> list[str]:
        """The names of the plans that are read from a local or remote branch."""
        remote_only = (name for name in self.remote_tips if BRANCH_PREFIX + name not in self._tips)
        return [*self.local_names, *(name for name in remote_only if name not in self.merged.locations)]

    def list_plans(self, include_merged: bool = True) -> list[Plan]:
        """Return the plans, oldest first. An unreadable plan is skipped, and its error is added to `load_errors`."""
        names = [*self.names_with_branch, *self.merged.locations] if include_merged else self.local_names
        return sorted(self.iter_plans(names), key=lambda plan: plan.record.id)

    def iter_plans(self, names: Collection[str]) -> Iterator[Plan]:
        """Yield the plans in `names`, faster than by calling `load_plan` for each."""
        branch_names = set(self.names_with_branch)
        if len(keys := self._get_branch_keys(branch_names.intersection(names))) > BULK_PARSE_THRESHOLD:
            path = get_index_path(self.repo, "branches")
            self._cached_records = load_or_compute(path, keys, self._read_branches, self._get_branch_keys(branch_names))
        merged_names = [name for name in names if name not in branch_names]
        self._reader.is_bulk = len(merged_names) > BULK_PARSE_THRESHOLD
        if len(merged_names) >= PRELOAD_THRESHOLD:
            locations = self.merged.locations
            self._reader.preload_records({locations[name][1] for name in merged_names if name in locations})
        for name in names:
            try:
                yield self.load_plan(name)
            except Error as error:
                self.load_errors[name] = error

    def _get_branch_keys(self, names: Iterable[str]) -> set[str]:
        tips_by_name = {name: (self._tips.get(BRANCH_PREFIX + name), self.remote_tips.get(name)) for name in names}
        return {f"{name} {tip}" for name, tips in tips_by_name.items() for tip in tips if tip}

    def _read_branches(self, keys: list[str]) -> Iterator[tuple[str, tuple[str, str]]]:
        self._reader.is_bulk = len(keys) > BULK_PARSE_THRESHOLD
        for key in keys:
            with suppress(Error, ValueError):  # `load_plan` reports the error
                plan, blob_id = self._load_plan_and_blob(*key.split(" "))
                yield key, (blob_id, plan.record.model_dump_json())

    def list_recent_idle_names(self, max_count: int) -> list[str]:
        """Of the `max_count` most recently updated plan branches, return those whose tip is not work in progress."""
        names = self.names_with_branch
        if len(names) > max_count:
            patterns, name_set = (f"refs/heads/{BRANCH_PREFIX}*", f"refs/remotes/*/{BRANCH_PREFIX}*"), set(names)
            options = ("--sort=-committerdate", "--format=%(refname:lstrip=-1)")
            refs = self.repo.git("for-each-ref", *options, *patterns, ok_codes=None)  # fails if any tip is corrupt
            recent_names = [name for name in dict.fromkeys(refs.split("\n")) if name in name_set]
            names = (recent_names or names)[:max_count]
        # Filter by commit message, so that concurrent plans do not parse each other's records.
        tips = (key.split(" ") for key in sorted(self._get_branch_keys(names)))
        return list({name: tip for name, tip in tips if self._is_idle(tip)})

    def _is_idle(self, tip: str) -> bool:
        with suppress(Error):
            return not IN_PROGRESS_PATTERN.search(self.repo.objects.get_message(tip))
        return False

    def list_open_plans(self) -> list[Plan]:
        return [plan for plan in self.list_plans(include_merged=False) if plan.is_open]

    def find_plan(self, query: str | None, default_to_latest: bool = False) -> Plan:
        """Find a plan by id, short id, slug, branch or a prefix of one. An empty `query` selects the default plan."""
        if not query:
            return self._find_default_plan(default_to_latest)
        text = query.strip().lower().removeprefix("refs/heads/").removeprefix(BRANCH_PREFIX)
        matches = next(filter(None, self._iter_match_groups(text)), [])
        if not matches:
            for name, error in self.load_errors.items():
                if is_name_match(name, text) or name[-SHORT_ID_LENGTH:] == text[-SHORT_ID_LENGTH:]:
                    raise error
            raise NoSuchPlanError(f"No plan matches {query!r}.", t"{PlanCommand('list', plan_id='')} shows them.")
        if len(matches) > 1:
            raise _create_ambiguity_error(f"{query!r} matches", matches)
        return self.load_plan(matches[0])

    def load_plan(self, name: str) -> Plan:
        tip, remote_tip = self._tips.get(BRANCH_PREFIX + name), self.remote_tips.get(name)
        is_fetched = False
        if remote_tip and remote_tip != tip:
            is_fetched = self.repo.is_ancestor(tip, remote_tip) if tip else not self.merged.find_location(name)
        tip = remote_tip if is_fetched else tip
        if not tip:
            if not (location := self.merged.find_location(name)):
                hint = t"{PlanCommand('list', plan_id='')} shows the others."
                raise NoSuchPlanError(f"Plan {name} no longer exists.", hint, EXIT_FAILED)
            path, blob_id = location
            plan = Plan(self.repo, name, self._reader.read_record(blob_id, path), None)
            if not plan.record.reverted:
                _override_fields(plan, phase="apply", processing_state="applied", reason="", conflict=None)
            return plan
        plan, blob_id = self._load_plan_and_blob(name, tip)
        plan.is_fetched = is_fetched
        if plan.state not in ("queued", "processing"):
            self._derive_state(plan, blob_id)
        if plan.state != "cancelled" and (target := self._resolve_target(plan)) != plan.record.target:
            _override_fields(plan, target=target)
            if plan.state not in ("queued", "processing"):
                self._derive_state(plan, blob_id)
        target_plan = None if plan.record.parent else self.find_target_plan(plan.record.target)
        if plan.state == "applied" and target_plan and target_plan.state == "cancelled":  # it will never be merged
            _override_fields(plan, phase="execute", processing_state="complete")
        if plan.is_open and any(check.waived for check in plan.record.checks):
            _drop_foreign_waivers(plan)
        return plan

    def find_target_plan(self, target: str | None) -> Plan | None:
        if target and target.startswith(BRANCH_PREFIX) and target not in self._targets_in_progress:
            self._targets_in_progress.add(target)
            try:
                with suppress(Error):
                    return self.load_plan(target.removeprefix(BRANCH_PREFIX))
            finally:
                self._targets_in_progress.remove(target)
        return None

    def _resolve_target(self, plan: Plan) -> str | None:
        """Return the plan's target. If that is the branch of an applied plan, return that plan's target."""
        target, visited = plan.record.target, set()
        while not plan.record.parent and target not in visited and (other := self.find_target_plan(target)):
            visited.add(target)
            if other.state == "applied" and other.record.target != plan.branch:
                target = other.record.target
        return target

    def load_plan_at(self, name: str, tip: str) -> Plan:
        """Load the plan as recorded in the commit `tip`, without derived state."""
        return self._load_plan_and_blob(name, tip)[0]

    def _load_plan_and_blob(self, name: str, tip: str) -> tuple[Plan, str]:
        repo, branch, path = self.repo, BRANCH_PREFIX + name, get_record_path(name)
        if cached := self._cached_records.get(f"{name} {tip}"):
            blob_id, record_json = cached
            self._reader.json_by_blob[blob_id] = record_json
            return Plan(repo, name, self._reader.read_record(blob_id, f"{branch}:{path}"), tip), blob_id
        tree = repo.objects.get_tree_id(tip)
        if not repo.objects.get_entry(tree, path):  # an adopted file's name has no short id
            slug = name[: -SHORT_ID_LENGTH - 1]
            path = next((file for stem, file, _ in self.merged.iter_record_files(tip, slug) if stem == slug), path)
        if not (entry := repo.objects.get_entry(tree, path)):
            hint = f"Restore the file on that branch; `git log {branch} -- {path}` finds it."
            raise Error("bad_plan", f"The branch {branch} has no {path}.", hint)
        return Plan(repo, name, self._reader.read_record(entry.id, f"{branch}:{path}"), tip), entry.id

    def get_target_tip(self, plan: Plan) -> str | None:
        return self._tips.get(plan.record.target or "")

    def find_containing_commit(self, plan: Plan) -> str | None:
        """Return the first of the target's tip, its upstream's tip and HEAD that contains the plan's record."""
        return next((commit for commit, _ in self._iter_containing_commits(plan)), None)

    def _iter_containing_commits(self, plan: Plan) -> Iterator[tuple[str, str]]:
        target = plan.record.target or ""
        names = [self._tips.get(target), self._upstreams.get(target)]
        # Checking out a plan's branch, or one of its commits, does not apply it.
        if not plan.tip or not (names[0] or (self._get_current_branch() or BRANCH_PREFIX).startswith(BRANCH_PREFIX)):
            names.append("HEAD")
        for name in filter(None, names):
            commit = name if name == names[0] else self._resolve_ref(name)
            if commit and (entry := plan.find_record_entry(commit)):
                yield commit, entry.id

    def _derive_state(self, plan: Plan, blob_id: str) -> None:
        """Derive whether the plan is applied from its target, since a forge or a rebase can merge it externally."""
        for commit, target_blob_id in self._iter_containing_commits(plan):
            is_same = target_blob_id == blob_id
            target_record = plan.record if is_same else record.read_record(self.repo, target_blob_id, plan.record_path)
            if target_record.reverted:
                plan.record = target_record
                return
            if self._is_merged_into(plan, commit, is_same):
                _override_fields(plan, phase="apply", processing_state="applied", reason="", conflict=None)
                return
        if plan.state == "applied":
            target = self.get_target_tip(plan)
            if target and self.repo.is_ancestor(plan.head, target) and not self.find_containing_commit(plan):
                _override_fields(plan, processing_state="cancelled", reverted=True, reason="Reverted with git.")
            else:
                _override_fields(plan, phase="execute", processing_state="complete")

    def _is_merged_into(self, plan: Plan, commit: str, has_same_record: bool) -> bool:
        repo = self.repo
        if has_same_record and "\nState: " in repo.objects.get_message(plan.head):
            return True  # the tip is the commit that wrote this record
        if repo.is_ancestor(plan.head, commit):
            return True
        for candidate in (commit, *changeset.list_record_commits(plan, commit)[-1:]):
            merge = changeset.merge_plan_into(plan, candidate, "target")
            if not merge.conflicts and merge.tree == merge.side_trees["ours"]:
                return True
        return "+" not in repo.git("cherry", commit, plan.head, plan.record.base)

    def _iter_match_groups(self, query: str) -> Iterator[list[str]]:
        """Yield groups of names that match `query`, best first. Most need only branch and file names, not records."""
        if query in self.local_names:
            yield [query]
        short_id = query[-SHORT_ID_LENGTH:] if len(query) == 26 else query
        merged_names = [*self.merged.match_locations(query), *self.merged.match_locations(short_id)]
        names = dict.fromkeys([*self.local_names, *merged_names, *self.remote_tips])
        yield [name for name in names if is_name_match(name, query)]
        yield [name for name in names if name[-SHORT_ID_LENGTH:] == short_id]
        # An adopted file's name does not end in its short id, so search all merged plans next.
        names = dict.fromkeys([*self.local_names, *self.merged.locations, *self.remote_tips])
        yield [name for name in names if name[-SHORT_ID_LENGTH:] == short_id]
        matches = {name for name in names if name.startswith(query) or name[-SHORT_ID_LENGTH:].startswith(query)}
        if query.startswith("0"):  # as every full id does
            ids = [(plan.record.id, plan.name) for plan in self.iter_plans(self.names_with_branch)]
            ids += [(header.id, header.name) for header in self.merged.headers]
            matches |= {name for plan_id, name in ids if plan_id.lower().startswith(query)}
        yield sorted(matches)

    def _find_default_plan(self, default_to_latest: bool) -> Plan:
        if (current_name := (self._get_current_branch() or "").removeprefix(BRANCH_PREFIX)) in self.local_names:
            return self.load_plan(current_name)
        local = self.list_plans(include_merged=False)
        candidates = [plan for plan in local if plan.is_open]
        fetched = [] if candidates else list(self.iter_plans(self.names_with_branch[len(self.local_names) :]))
        candidates = candidates or [plan for plan in fetched if plan.is_open]
        # A complete read-only plan has nothing to apply, so prefer any other plan.
        unfinished = [plan for plan in candidates if not (plan.record.read_only and plan.state == "complete")]
        candidates = unfinished or candidates
        candidates = [plan for plan in candidates if not plan.record.parent] or candidates
        if not candidates and self.load_errors:
            raise next(iter(self.load_errors.values()))
        if not candidates and default_to_latest:
            closed = [plan for plan in local or [*fetched, *self._iter_latest_merged()] if not plan.record.parent]
            candidates = sorted(closed, key=lambda plan: plan.record.id)[-1:]
        if not candidates:
            hint = t'Name one from {PlanCommand("list", plan_id="")}, or start one with `cleveragents run "GOAL"`.'
            raise NoSuchPlanError("There is no open plan.", hint)
        if len(candidates) > 1:
            raise _create_ambiguity_error("There are", [plan.name for plan in candidates])
        return candidates[0]

    def _iter_latest_merged(self) -> Iterator[Plan]:
        newest_first = (header.name for header in reversed(self.merged.headers) if not header.is_subplan)
        return islice((plan for name in newest_first for plan in self.iter_plans([name])), 1)

    def is_action_used(self, action: str) -> bool:
        """Return whether a plan that is not cancelled uses any version of `action`."""
        merged = ([header.name] for header in self.merged.headers if header.action.partition("@")[0] == action)
        plans = (plan for names in chain([self.names_with_branch], merged) for plan in self.iter_plans(names))
        return any(plan.record.action.partition("@")[0] == action and plan.state != "cancelled" for plan in plans)


def _override_fields(plan: Plan, **fields: object) -> None:
    plan.record = plan.record.model_copy(update=fields)


def _drop_foreign_waivers(plan: Plan) -> None:
    waivers = load_local_waivers(plan)
    checks = [item.model_copy(update={"waived": item.waived and item.name in waivers}) for item in plan.record.checks]
    _override_fields(plan, checks=checks)


def _create_ambiguity_error(prefix: str, names: list[str]) -> Error:
    message = f"{prefix} {len(names)} plans: {', '.join(names[:10])}{', ...' if len(names) > 10 else ''}"
    return Error("ambiguous_plan", message, f"Name one, such as {names[0][-SHORT_ID_LENGTH:]}.", EXIT_USAGE)
