// Shows the view that the address names, and draws it again when the address, the runs or the theme change.

import * as address from "./address.js";
import { curvesView } from "./curves-view.js";
import { detailsView } from "./details-view.js";
import { h, render } from "./dom.js";
import { episodeView } from "./episode-view.js";
import { filesView } from "./files-view.js";
import { choice } from "./filters.js";
import { plural } from "./format.js";
import { mediaView } from "./media-view.js";
import { picks } from "./picks.js";
import { qtableView } from "./qtable-view.js";
import { runEpisodesView } from "./run-episodes-view.js";
import { addressedRun, followAddress, store, watch } from "./runs.js";
import { runsView } from "./runs-view.js";
import { setUpSignOut } from "./sign-out.js";
import { setUpTheme } from "./theme.js";
import { empty, failure, loading, noSuchRun } from "./widgets.js";

const unknownView = (root) => () =>
  render(root, empty("There is no such page", h("a", { href: address.link("runs") }, "Go to the list of runs"), "."));

// A view takes its element and a signal that fires when it is left, and returns the function that draws it.
// It is started afresh when one of its `subject` parameters changes.
const VIEWS = new Map([
  ["runs", { start: runsView, title: "Runs", subject: [] }],
  ["curves", { start: curvesView, title: "Curves", subject: [] }],
  ["run", { start: detailsView, title: "Details", subject: ["project", "run"] }],
  ["qtable", { start: qtableView, title: "Q-tables", subject: ["project", "run"] }],
  ["media", { start: mediaView, title: "Media", subject: ["project", "run", "pick"] }],
  ["files", { start: filesView, title: "Files", subject: ["project", "run"] }],
  ["episodes", { start: runEpisodesView, title: "Episodes", subject: ["project", "run"] }],
  ["episode", { start: episodeView, title: "Episode", subject: ["project", "run", "stream", "episode"] }],
]);

const main = document.getElementById("view");
let shown = null;

function draw() {
  followAddress();
  const view = VIEWS.get(address.view()) ?? { start: unknownView, title: "No such page", subject: [] };
  const run = addressedRun();
  drawTop(view, run);
  let [identity, start] = [JSON.stringify([address.view(), view.subject.map(address.param)]), view.start];
  const lacksRun = view.subject.includes("run") && !run;
  if (!store.runs || (lacksRun && store.isOutdated)) [identity, start] = ["waiting", (root) => () => render(root, store.error ? failure(store.error) : loading("the runs"))];
  else if (lacksRun) [identity, start] = ["missing", (root) => () => render(root, noSuchRun())];
  if (shown?.identity !== identity) {
    shown?.ending.abort();
    const [root, ending] = [h("div", { class: "view" }), new AbortController()];
    main.replaceChildren(root);
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
    shown = { identity, ending, draw: start(root, ending.signal) };
  }
  shown.draw();
}

function drawTop(view, run) {
  const isOfRuns = ["runs", "curves"].includes(address.view()) || picks().length > 1;
  const values = isOfRuns ? choice() : { project: address.param("project") };
  const tab = (name) =>
    h("a", { href: address.link(name, values), "aria-current": address.view() === name && "page" }, VIEWS.get(name).title);
  render(document.getElementById("sections"), tab("runs"), tab("curves"), picks().length > 1 && tab("media"));
  const live = store.error ? 0 : store.live;
  render(document.getElementById("live"), live > 0 && h("a", { class: "badge running", href: address.link("runs", { state: "running" }) }, plural(live, "live run")));
  const subject = address.params("run").length === 1 ? run?.name : address.param("project");
  const phase = address.view() === "curves" && address.param("phase");
  document.title = [phase ? `${view.title} in ${phase}` : view.title, subject, "Rollbook"].filter(Boolean).join(" · ");
}

addEventListener("keydown", (event) => {
  const filter = document.querySelector("input[type=search]");
  if (event.key === "/" && filter && !event.target.matches("input[type=search], select")) {
    event.preventDefault();
    filter.focus();
  }
});
setUpTheme(document.getElementById("theme"), draw);
setUpSignOut(document.getElementById("sign-out"));
address.follow(draw);
watch(draw);
