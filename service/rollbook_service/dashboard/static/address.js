// The address holds all that a view shows, as `#/view?name=value`, so each can be bookmarked and sent on.

const WRITE_MILLISECONDS = 350; // browsers refuse a page that rewrites its address much more often
const LASTING = ["phase", "stat", "points", "scale", "seeds"];

let current = read();
let written = location.hash;
let listener = () => {};
let pending = null;

function read() {
  const [, view, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { view: view || "runs", params: new URLSearchParams(query) };
}

function changed(params, changes) {
  const next = new URLSearchParams(params);
  for (const [name, value] of Object.entries(changes)) {
    next.delete(name);
    for (const one of [value].flat()) if (one != null && one !== "") next.append(name, one);
  }
  return next;
}

function write() {
  if (pending === null) return;
  clearTimeout(pending);
  pending = null;
  if (location.hash !== written) return; // the user has gone elsewhere, and the event that says so is on its way
  history.replaceState(null, "", here());
  written = location.hash;
}

export const view = () => current.view;
export const param = (name) => current.params.get(name);
export const params = (name) => current.params.getAll(name);
export const wholeParam = (name) => (/^\d{1,15}$/.test(param(name) ?? "") ? Number(param(name)) : null);

/** The parameter if it is one of `choices`, or else the first of those. */
export const choiceParam = (name, choices) => (choices.includes(param(name)) ? param(name) : choices[0]);

/** A link to any view. It keeps the settings of the curves, so that they mean the same on coming back to them. */
export function link(view, values = {}, base = [...current.params].filter(([name]) => LASTING.includes(name))) {
  const query = String(changed(base, values));
  return `#/${view}${query && "?"}${query}`;
}

/** A link to this view with some parameters changed. */
export const here = (changes = {}) => link(current.view, changes, current.params);

/** Changes parameters. With `remember`, the browser's Back undoes it. */
export function set(changes, { remember = false } = {}) {
  if (remember) write();
  current.params = changed(current.params, changes);
  if (remember) {
    history.pushState(null, "", here());
    written = location.hash;
  } else pending ??= setTimeout(write, WRITE_MILLISECONDS);
  listener();
}

export function follow(onChange) {
  listener = onChange;
  addEventListener("click", write, true); // before a link leaves this entry of the history
  addEventListener("hashchange", () => {
    clearTimeout(pending);
    pending = null;
    [current, written] = [read(), location.hash];
    listener();
  });
  listener();
}
