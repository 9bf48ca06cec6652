// The Changes tab and the diff viewer: files, lines and review comments.

import { openGuidanceDialog } from "../actions.js";
import { getJson } from "../api.js";
import {
  createForm,
  escapeInvisible,
  h,
  reconcileChildren,
  renderError,
  runWhenNearViewport,
  setChildren,
} from "../dom.js";
import { formatCount, renderDiffstat } from "../format.js";

const FILE_BATCH_SIZE = 20;
const LINES_PER_BLOCK = 100; // the browser lays out only the blocks that are in view
const DEFERRED_HIGHLIGHT_LINES = 400; // with this many changed lines, a file is rendered as plain text first
const COLLAPSE_LINES = 10000; // with this many changed lines, a file starts collapsed
const LINE_HEIGHT = 20;
const FILE_MODE_LABELS = { 100755: "executable", 120000: "symbolic link", 160000: "submodule" };

export function createChangesView(page) {
  const [list, total] = [createFileList(page), h("span")];
  const filterInput = h("input", {
    type: "search",
    placeholder: "Filter files",
    "aria-label": "Filter files",
    oninput: update,
  });
  const toolbar = h(".toolbar", total, filterInput);
  function update() {
    const { files } = page.displayedChanges;
    const matches = files.filter(({ path }) => path.toLowerCase().includes(filterInput.value.trim().toLowerCase()));
    setChildren(
      total,
      files.length ? [`${formatCount(matches.length, "file")} `, renderDiffstat(matches)] : "No changes yet.",
    );
    filterInput.hidden = files.length < 6 && !filterInput.value;
    list.showFiles(matches);
  }
  return { element: h("div", toolbar, list.element), update };
}

/** Create a list that renders files lazily and reuses unchanged ones. If `page` is null, comments are disabled. */
export function createFileList(page) {
  const [element, sectionCache] = [h(".files"), new Map()];
  let fileLimit = FILE_BATCH_SIZE;
  function showFiles(files) {
    const sections = files.slice(0, fileLimit).map((file) => {
      const key = JSON.stringify(file);
      if (!sectionCache.has(key)) sectionCache.set(key, renderFile(page, file));
      return sectionCache.get(key);
    });
    if (files.length > fileLimit) {
      const showMore = () => {
        fileLimit += FILE_BATCH_SIZE;
        showFiles(files);
      };
      sections.push(h("button.quiet.more", { onclick: showMore }, formatCount(files.length - fileLimit, "more file")));
      runWhenNearViewport(sections.at(-1), showMore);
    }
    reconcileChildren(element, sections);
  }
  return { element, showFiles };
}

export function focusAdjacentFile(offset) {
  const headers = [...document.querySelectorAll(".file > summary")];
  const currentIndex = headers.indexOf(document.activeElement.closest(".file")?.firstChild);
  const next = headers[Math.max(0, currentIndex + offset)];
  next?.focus({ preventScroll: true });
  next?.parentElement.scrollIntoView();
}

function renderFile(page, file) {
  const changedLineCount = file.added + file.removed;
  const body = h(".lines");
  body.style.minHeight = `${(changedLineCount + 1) * LINE_HEIGHT}px`;
  let hasFullContext = false;
  let isLoaded = false;

  async function loadHunks() {
    isLoaded = true;
    const query = { path: file.path, old: file.old?.blob, new: file.new?.blob, whole: hasFullContext };
    try {
      if ([file.old?.mode, file.new?.mode].includes("160000")) {
        setChildren(
          body,
          h("p.empty", `Commit ${file.old?.blob.slice(0, 10) ?? "none"} → ${file.new?.blob.slice(0, 10) ?? "none"}`),
        );
      } else {
        const rows = renderHunks(
          page,
          file,
          body,
          await getJson("/hunks", { ...query, colour: changedLineCount < DEFERRED_HIGHLIGHT_LINES }),
        );
        if (changedLineCount >= DEFERRED_HIGHLIGHT_LINES)
          getJson("/hunks", query).then(
            (highlighted) => applyHighlighting(rows, highlighted),
            () => {},
          );
      }
    } catch (error) {
      isLoaded = false;
      setChildren(body, renderError(error));
    }
    body.style.minHeight = "";
  }

  const toggleFullContext = (event) => {
    event.preventDefault();
    hasFullContext = !hasFullContext;
    event.target.ariaPressed = hasFullContext;
    element.open = true;
    loadHunks();
  };
  const basenameIndex = file.path.lastIndexOf("/") + 1;
  const labels = [
    !file.old ? "new" : !file.new ? "deleted" : file.old_path && `was ${file.old_path}`,
    file.new &&
      file.new.mode !== file.old?.mode &&
      (FILE_MODE_LABELS[file.new.mode] ?? (file.old && "now a regular file")),
  ];
  const header = h(
    "summary",
    h("span.path", h("span.muted", file.path.slice(0, basenameIndex)), file.path.slice(basenameIndex)),
    labels.filter(Boolean).map((label) => h("span.pill.neutral", label)),
    page?.plan.flags.some((flag) => flag.endsWith(`: ${file.path}`)) && h("span.pill.warning", "flagged"),
    file.added === null ? h("span.diffstat.muted", "binary") : renderDiffstat([file]),
    file.old &&
      file.new &&
      changedLineCount &&
      h("button.quiet", { onclick: toggleFullContext, "aria-pressed": "false" }, "Whole file"),
  );
  const ontoggle = () => element.open && !isLoaded && loadHunks();
  const element = h(
    "details.file",
    { open: changedLineCount < COLLAPSE_LINES, ontoggle, onkeydown: handleArrowKey },
    header,
    body,
  );
  const openEditor = (row) => row && page?.isOpen && editComment(page, file, row);
  body.addEventListener(
    "click",
    (event) => event.target.matches(".number") && openEditor(event.target.closest(".line")),
  );
  body.addEventListener("keydown", (event) => {
    if (!event.target.matches(".line") || !["c", "Enter"].includes(event.key) || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    openEditor(event.target);
  });
  body.classList.toggle("commentable", Boolean(page?.isOpen));
  return element;
}

// Cloning a row is several times faster than building it, which matters for thousands of lines.
const ROW_TEMPLATE = h(".line", { tabindex: -1 }, h("span.number"), h("span.number"), h("span.code"));

function renderHunks(page, file, body, { hunks, left_out: omissionReason }) {
  const [rows, parts] = [[], []];
  for (const { heading, lines } of hunks) {
    parts.push(h(".hunk", heading));
    for (const [index, [oldNumber, newNumber, segments]] of lines.entries()) {
      if (index % LINES_PER_BLOCK === 0) {
        parts.push(h(".block"));
        parts.at(-1).style.containIntrinsicHeight =
          `auto ${Math.min(LINES_PER_BLOCK, lines.length - index) * LINE_HEIGHT}px`;
      }
      const row = ROW_TEMPLATE.cloneNode(true);
      if (!oldNumber || !newNumber) row.classList.add(newNumber ? "added" : "removed");
      // Line numbers are attributes so that copying the code does not include them.
      if (oldNumber) row.firstChild.setAttribute("data-number", oldNumber);
      if (newNumber) row.children[1].setAttribute("data-number", newNumber);
      renderCode(row, segments);
      rows.push(row);
      parts.at(-1).append(row);
      if (page?.drafts.size && page.drafts.has(getCommentLocation(file, row).key))
        row.after(renderDraft(page, file, row));
    }
  }
  const omissionMessages = {
    binary: "A binary file.",
    "too large": "This file is over 4 MiB. `cleveragents plan diff` shows it.",
  };
  setChildren(body, parts.length ? parts : h("p.empty", omissionMessages[omissionReason] ?? "No line has changed."));
  return rows;
}

function renderCode(row, segments) {
  const nodes = segments.map(([style, text]) => {
    if (!style) return escapeInvisible(text);
    return Object.assign(document.createElement("span"), { className: style, textContent: escapeInvisible(text) });
  });
  row.lastChild.replaceChildren(...nodes);
}

async function applyHighlighting(rows, { hunks }) {
  for (const [index, [, , segments]] of hunks.flatMap(({ lines }) => lines).entries()) {
    renderCode(rows[index], segments);
    if (index % 1000 === 999) await new Promise((resolve) => setTimeout(resolve));
  }
}

function handleArrowKey(event) {
  const offset = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!offset || !event.target.matches(".line, summary")) return;
  const focusTargets = [...event.currentTarget.parentElement.querySelectorAll("summary, [open] .line")];
  const next = focusTargets[focusTargets.indexOf(event.target) + offset];
  if (next) event.preventDefault();
  next?.focus();
}

function getCommentLocation(file, row) {
  const side = row.matches(".removed") ? "old" : "new";
  const line = Number(row.children[side === "old" ? 0 : 1].dataset.number);
  return { side, line, key: `${file.path} ${file[side].blob} ${line}` };
}

function editComment(page, file, row) {
  const { side, line, key } = getCommentLocation(file, row);
  if (row.nextSibling?.matches("form")) return row.nextSibling.querySelector("textarea").focus();
  if (row.nextSibling?.matches(".draft")) row.nextSibling.remove();
  const [{ drafts }, previousDraft] = [page, page.drafts.get(key)];
  const saveDraft = (comment) => (comment?.text.trim() ? drafts.set(key, comment) : drafts.delete(key));
  const closeEditor = () => {
    editor.replaceWith(...(drafts.has(key) ? [renderDraft(page, file, row)] : []));
    page.renderDraftBar();
    row.focus();
  };
  const cancelEdit = () => {
    saveDraft(previousDraft);
    closeEditor();
  };
  const submit = async ({ intent }) => {
    if (intent === "send" && drafts.size === 1 && drafts.has(key)) {
      await page.postAction("prompt", { comments: [drafts.get(key)] }, "Comment sent.");
      drafts.delete(key);
    }
    closeEditor();
    if (intent === "send" && drafts.size) openGuidanceDialog(page);
  };
  // Save on every input, since a running plan can change the file, which removes this editor.
  const oninput = () =>
    saveDraft({ path: file.path, line, side, code: row.lastChild.textContent.slice(0, 1000), text: textarea.value });
  const onkeydown = (event) => event.key === "Escape" && cancelEdit();
  const textarea = h("textarea", {
    name: "text",
    rows: 2,
    "aria-label": `Comment on line ${line}`,
    oninput,
    onkeydown,
  });
  textarea.value = previousDraft?.text ?? "";
  const editor = createForm(
    ".comment-box",
    submit,
    textarea,
    h(
      ".buttons",
      h("button.primary", { name: "intent", value: "send" }, "Send now"),
      h("button", { name: "intent", value: "save" }, "Save draft"),
      h("button.quiet", { type: "button", onclick: cancelEdit }, "Close"),
    ),
  );
  row.after(editor);
  textarea.focus();
}

function renderDraft(page, file, row) {
  const editButton = h("button.quiet", { onclick: () => editComment(page, file, row) }, "Edit");
  return h(
    ".comment-box.draft",
    h("p.text", page.drafts.get(getCommentLocation(file, row).key).text),
    h("span.pill.active", "not sent"),
    editButton,
  );
}
