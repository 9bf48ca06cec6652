// DOM helpers. Every string becomes a text node, so content from a repo or a model cannot inject markup.

// Control characters, and characters that hide or reorder text. They are shown as code points, for the reviewer.
const INVISIBLE_CHARACTERS =
  /[\0-\x08\x0b-\x1f\x7f-\x9f\xad\u061c\u115f\u1160\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\u3164\ufeff\uffa0\u{e0000}-\u{e01ef}]/gu;

export function escapeInvisible(text) {
  return text.replace(
    INVISIBLE_CHARACTERS,
    (char) => `‹U+${char.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}›`,
  );
}

/** Create an element, hyperscript style: h("a.row", {href}, "text", child). Attributes are optional. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.className = classes.filter(Boolean).join(" ");
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
      else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
    }
  }
  return children.length ? setChildren(element, ...children) : element;
}

/** Replace the children of `element`, flattening arrays and omitting falsy values. Return `element`. */
export function setChildren(element, ...children) {
  const nodes = children.flat(Infinity).filter(Boolean);
  element.replaceChildren(...nodes.map((child) => (typeof child === "string" ? escapeInvisible(child) : child)));
  return element;
}

/** Set the children of `element` without moving those already in position, so that they keep the focus. */
export function reconcileChildren(element, children) {
  const expectedChildren = new Set(children);
  for (const child of [...element.children]) if (!expectedChildren.has(child)) child.remove();
  let next = element.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else element.insertBefore(child, next);
  }
}

/** Call `callback` once, when `element` is about to be scrolled into view. */
export function runWhenNearViewport(element, callback) {
  const observer = new IntersectionObserver(
    (entries) => {
      if (!entries.some((entry) => entry.isIntersecting)) return;
      observer.disconnect();
      callback();
    },
    { root: document.getElementById("plan"), rootMargin: "1200px" },
  );
  observer.observe(element);
}

export const renderError = (error) =>
  h(
    ".error-message",
    { role: "alert" },
    h("p.text", error.message),
    error.hint && h("p.hint", renderInlineCode(error.hint)),
  );

/** Split `text` into strings and, for each span in backticks, a code element. */
export const renderInlineCode = (text) =>
  text.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));

let toastTimer;
export function showToast(text) {
  const element = setChildren(document.getElementById("toast"), text);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => setChildren(element), 4000);
}

/** Create a form that is disabled while `submit` runs and shows its error, if any. Ctrl-Enter submits it. */
export function createForm(selector, submit, ...children) {
  const [fields, statusArea] = [h("fieldset", ...children), h("div")];
  const onsubmit = async (event) => {
    event.preventDefault();
    const [values, focused] = [Object.fromEntries(new FormData(element, event.submitter)), document.activeElement];
    fields.disabled = true;
    setChildren(statusArea, element.dataset.busyText && h("p.busy", element.dataset.busyText));
    try {
      await submit(values);
      setChildren(statusArea);
    } catch (error) {
      setChildren(statusArea, renderError(error));
    }
    fields.disabled = false;
    if (document.activeElement === document.body) focused.focus();
  };
  const onkeydown = (event) => {
    // Only in an input: on a Deny or Not now button, it would trigger the opposite action.
    const isSubmitShortcut = event.key === "Enter" && (event.ctrlKey || event.metaKey);
    if (isSubmitShortcut && event.target.matches("input, textarea")) element.querySelector(".primary")?.click();
  };
  const element = h(`form${selector}`, { onsubmit, onkeydown }, fields, statusArea);
  return element;
}

/** Open a modal form that closes when `submit` succeeds. Without `submitLabel`, it has only a Close button. */
export function openDialog({ title, submitLabel, submit, busyText, variant = "" }, ...children) {
  const closeButton = h(
    "button",
    { type: "button", onclick: () => element.close() },
    submitLabel ? "Not now" : "Close",
  );
  const buttonRow = h(".buttons", submitLabel && h(`button.primary.${variant}`, submitLabel), closeButton);
  const body = createForm(
    "",
    (values) => submit(values).then(() => element.close()),
    h("h2", title),
    children,
    buttonRow,
  );
  if (busyText) body.dataset.busyText = busyText;
  const element = h("dialog", { "aria-label": title, onclose: () => element.remove() }, body);
  document.body.append(element);
  element.showModal();
  return element;
}

export const createField = (label, control) => h("label.field", h("span", label), control);
export const createChoice = (attributes, ...label) => h("label.choice", h("input", attributes), h("span", label));
