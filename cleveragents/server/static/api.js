// The HTTP client. The token is in localStorage, which is per origin: a cookie would be sent to every port of the host.

export const authEvents = new EventTarget();
export const setToken = (token) => localStorage.setItem("token", token);

async function sendRequest(path, options = {}) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}`, ...options.headers };
  let response;
  try {
    response = await fetch(path, { ...options, headers });
  } catch {
    throw { code: "offline", message: "The server is not responding.", hint: "Is `cleveragents serve` still running?" };
  }
  if (response.ok) return response;
  if (response.status === 401 && path !== "/session") authEvents.dispatchEvent(new Event("unauthorized"));
  throw (await response.json().catch(() => ({}))).error ?? { message: `The server returned HTTP ${response.status}.` };
}

export async function getJson(path, query = {}) {
  const parameters = Object.entries(query).filter(([, value]) => value != null);
  return (await sendRequest(`${path}?${new URLSearchParams(parameters)}`)).json();
}

export async function postJson(path, body = {}) {
  const headers = { "Content-Type": "application/json" };
  return (await sendRequest(path, { method: "POST", headers, body: JSON.stringify(body) })).json();
}

/**
 * Pass the server-sent events at `path` to `onEvents` until `signal` aborts, resuming after any disconnection.
 * `onError` receives each error, and null after each successful connection.
 * This uses fetch because EventSource cannot send a token. A hidden page disconnects, because a browser allows only
 * six connections per server across all tabs.
 */
export async function subscribeToEvents(path, signal, onEvents, onError) {
  let lastId;
  while (!signal.aborted) {
    const connection = new AbortController();
    const connectionSignal = AbortSignal.any([signal, connection.signal]);
    document.addEventListener("visibilitychange", () => connection.abort(), { signal: connectionSignal });
    try {
      if (document.hidden) await new Promise((resolve) => connectionSignal.addEventListener("abort", resolve));
      const response = await sendRequest(path, {
        signal: connectionSignal,
        headers: lastId && { "Last-Event-ID": lastId },
      });
      onError(null);
      for await (const events of parseEventStream(response.body)) {
        const failure = events.at(-1).event === "error" && events.pop().data;
        lastId = events.at(-1)?.id ?? lastId;
        if (events.length) onEvents(events);
        if (failure) throw failure;
      }
    } catch (error) {
      if (!connectionSignal.aborted) onError(error);
    }
    if (!connectionSignal.aborted) await new Promise((resolve) => setTimeout(resolve, 1000));
    connection.abort();
  }
}

async function* parseEventStream(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const blocks = (buffer + chunk.value).split("\n\n");
    buffer = blocks.pop();
    const events = blocks
      .map((block) => Object.fromEntries(block.split("\n").map((line) => line.split(/: (.*)/s))))
      .filter((event) => event.data)
      .map((event) => ({ ...event, data: JSON.parse(event.data) }));
    if (events.length) yield events;
  }
}
