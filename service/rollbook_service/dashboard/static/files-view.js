// The list of a run's saved files, each version with its download.

import * as address from "./address.js";
import { Query } from "./api.js";
import { h, render } from "./dom.js";
import { bytes, count, moment, plural } from "./format.js";
import { FIRST_PAGE, pager, sortable } from "./paging.js";
import { addressedRun, keyOf, versionOf } from "./runs.js";
import { downloadLink } from "./stored-files.js";
import { checkbox, empty, placeholder, runHeader, search, table } from "./widgets.js";

export function filesView(root, signal) {
  const query = new Query("files", signal, draw);
  function draw() {
    const run = addressedRun();
    const choices = { find: address.param("find"), latest: !!address.param("latest"), sort: address.param("sort"), offset: address.wholeParam("offset") };
    query.want({ run: keyOf(run), ...choices }, versionOf([run]));
    const { result } = query;
    const none = () => empty("This run has no files", "Keep a checkpoint or any other file with ", h("code", {}, "run.save"), ".");
    const missing = placeholder(query, "the files") ?? (result.count ? null : none());
    render(root, runHeader(run), missing ?? [controls(result), h("div", { class: query.isOutdated ? "card files stale" : "card files", key: "list" }, rows(result, run))]);
  }
  return draw;
}

function controls(result) {
  return h(
    "div",
    { class: "controls listing", key: "controls" },
    search("Name", "find", "any part of it", FIRST_PAGE),
    result.names < result.count && checkbox("Only the latest of each name", "latest"),
    pager(result) ?? h("p", { class: "pager muted" }, `${plural(result.count, "version")} of ${plural(result.names, "file")}, ${bytes(result.size)} in all`),
  );
}

function rows({ page }, run) {
  if (!page.length) return empty("No file matches", "Type another part of its name.");
  const column = sortable("-step");
  const columns = [
    column("name", "Name", (row) => row.name, "name"),
    column("step", "Step", (row) => count(row.step), "figure"),
    column("size", "Size", (row) => h("span", { title: plural(row.size, "byte") }, bytes(row.size)), "figure"),
    column("saved_at", "Saved", (row) => moment(row.saved_at), "figure"),
    ["SHA-256", (row) => h("code", { class: "muted", title: row.sha256 }, row.sha256.slice(0, 12)), "figure"],
    [h("span", { class: "unseen" }, "Download"), (row) => downloadLink(keyOf(run), row), "figure"],
  ];
  return table(columns, page);
}
