// The runs that are ticked. Two projects may each have a run of one id, so an address that has no `project` names
// each run as `pick=project/id`, and any other as `run=id`.

import * as address from "./address.js";

export const NO_PICKS = { run: null, pick: null };

const escaped = (project) => project.replaceAll("%", "%25").replaceAll("/", "%2F");
const unescaped = (text) => text.replaceAll("%2F", "/").replaceAll("%25", "%");

/** Each as [project, id]. A project of null stands for any. */
export function picks() {
  const named = address.params("pick").map((text) => text.match(/^([^/]+)\/(.+)$/s)).filter(Boolean);
  const own = address.params("run").filter(Boolean).map((id) => [address.param("project") || null, id]);
  return [...own, ...named.map(([, project, id]) => [unescaped(project), id])];
}

/** The parameters that name these runs, in an address that has this `project`. */
export function pickParams(keys, project) {
  const isPlain = ([own]) => own === null || own === project;
  return { run: keys.filter(isPlain).map(([, id]) => id), pick: keys.filter((key) => !isPlain(key)).map(([own, id]) => `${escaped(own)}/${id}`) };
}

/** Returns what tells whether a [project, id] is among `keys`. */
export function among(keys) {
  const texts = new Set(keys.map((key) => JSON.stringify(key)));
  return ([project, id]) => texts.has(JSON.stringify([project, id])) || texts.has(JSON.stringify([null, id]));
}

export function setPicked(keys, isPicked) {
  const ids = new Set(keys.map(([, id]) => id));
  const isOwn = among(keys);
  const others = picks().filter(([project, id]) => !(project === null ? ids.has(id) : isOwn([project, id])));
  address.set(pickParams(isPicked ? [...others, ...keys] : others, address.param("project")));
}
