// The Commits tab: each commit's diff, with its step and the preceding decision.

import { getJson } from "../api.js";
import { h, reconcileChildren, renderError, runWhenNearViewport, setChildren } from "../dom.js";
import { getPlanUrl } from "../format.js";
import { createFileList } from "./diff.js";

export function createCommitsView(page) {
  const [element, sectionCache] = [h("div"), new Map()];
  async function update() {
    const [commits, decisions] = await Promise.all([
      getJson(`${page.path}/commits`),
      getJson(`${page.path}/decisions`, { superseded: true }),
    ]);
    const sections = commits
      .filter((commit) => commit.changes_code)
      .map((commit) => {
        const decision = decisions.find(({ id }) => id === commit.decision);
        const key = `${commit.commit} ${decision?.id} ${decision?.superseded}`;
        if (!sectionCache.has(key)) sectionCache.set(key, renderCommit(page, commit, decision));
        return sectionCache.get(key);
      });
    reconcileChildren(element, sections.length ? sections : [h("p.empty", "No commit has changed any code yet.")]);
  }
  return { element, update };
}

function renderCommit(page, { commit, subject, step, tool, actor }, decision) {
  const list = createFileList(page);
  const sidebar = h(
    "aside",
    h("p.metadata", step && h("b", `Step ${step}`), h("code", commit.slice(0, 8)), tool ?? actor),
    h("h3", subject),
    decision &&
      h(
        "a.decision-link",
        { href: getPlanUrl(page.name, "decisions") },
        h("span.muted", decision.question, decision.superseded && " (since corrected)"),
        h("span", decision.chosen),
      ),
  );
  const element = h("section.commit", sidebar, list.element);
  const loadFiles = async () => list.showFiles((await getJson(`${page.path}/changes`, { commit })).files);
  runWhenNearViewport(element, () => loadFiles().catch((error) => setChildren(list.element, renderError(error))));
  return element;
}
