// One run's facts: its tags and notes, its config, its drops, its streams and its writers.

import { Query } from "./api.js";
import { h, render } from "./dom.js";
import { bytes, compact, count, duration, moment } from "./format.js";
import { addressedRun, keyOf, versionOf } from "./runs.js";
import { facts, placeholder, runHeader, table } from "./widgets.js";

export function detailsView(root, signal) {
  const query = new Query("run", signal, draw);
  function draw() {
    const run = addressedRun();
    query.want({ run: keyOf(run) }, versionOf([run]));
    render(root, runHeader(run), placeholder(query, "the run") ?? details(run, query.result));
  }
  return draw;
}

function details(run, { tags, notes, config, config_changes: changes, streams, stream_count, writers, writer_count }) {
  const section = (title, ...content) => h("section", { class: "card padded", key: title }, h("h2", {}, title), content);
  const rest = (listed, all) => listed.length < all && h("p", { class: "muted" }, `These are the first ${listed.length} of ${count(all)}. rollbook sql lists them all.`);
  const overview = [
    ["Id", run.id],
    ["User", run.user],
    tags.length > 0 && ["Tags", h("span", { class: "run-tags" }, tags.map((tag) => h("span", { class: "badge" }, tag)))],
    ["Started", run.started_at ? moment(run.started_at) : "unknown"],
    ["Took", duration(run.heard_at - run.started_at)],
    ["Steps", count(run.steps)],
    ["Episodes", count(run.episodes)],
    ["Steps/s", run.rate && compact(run.rate)],
    ["Size", bytes(run.size_bytes)],
  ];
  const streamColumns = [
    ["Name", (stream) => h("span", { title: stream.stream }, stream.name)],
    ["Phase", (stream) => stream.phase],
    ["Environment", (stream) => stream.env_id],
    ["Observations", (stream) => stream.observation_space, "code"],
    ["Actions", (stream) => stream.action_space, "code"],
    ["Lanes", (stream) => stream.lanes, "figure"],
    ["Steps kept", (stream) => `${Number((stream.sample * 100).toPrecision(3))}%`, "figure"],
  ];
  const writerColumns = [
    ["Started", (writer) => moment(Date.parse(writer.started_at) / 1000)],
    ["User", (writer) => writer.user],
    ["Host", (writer) => writer.host],
    ["Commit", (writer) => writer.git_commit.slice(0, 12), "code"],
    ["Resumed from", (writer) => writer.resume_step != null && count(writer.resume_step), "figure"],
    ["Versions", (writer) => Object.entries(writer.versions).map((pair) => pair.join(" ")).join(", "), "muted"],
  ];
  const setting = (text) => text ?? h("span", { class: "muted" }, "(not set)");
  const changeColumns = [
    ["Attempt started", (change) => moment(change.started_at)],
    ["Resumed from", (change) => change.resume_step != null && count(change.resume_step), "figure"],
    ["Key", (change) => change.key, "code"],
    ["Before", (change) => setting(change.before), "code"],
    ["After", (change) => setting(change.after), "code"],
  ];
  const moreChanges = changes.rows.length < changes.count && h("p", { class: "muted" }, `These are the first ${changes.rows.length} of ${count(changes.count)}. rollbook show lists them all.`);
  return [
    h("div", { class: "card padded", key: "facts" }, facts(overview)),
    notes !== "" && section("Notes", h("p", { class: "run-notes" }, notes)),
    run.dropped.length > 0 && section("What could not be recorded", facts(run.dropped.map(([reason, times]) => [reason, count(times)]), "pairs")),
    section("Config", config.length ? facts(config, "pairs") : h("p", { class: "muted" }, "None. Pass config= to rollbook.init to keep one.")),
    changes.count > 0 && section("What later attempts changed in the config", table(changeColumns, changes.rows), moreChanges),
    streams.length > 0 && section("Streams", table(streamColumns, streams), rest(streams, stream_count)),
    section("Writers", table(writerColumns, writers), rest(writers, writer_count)),
  ];
}
