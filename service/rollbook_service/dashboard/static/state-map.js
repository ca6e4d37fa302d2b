// All of a Q-table's states at a glance: a cell for each, coloured by value, greedy action or change.

import * as address from "./address.js";
import { h, render } from "./dom.js";
import { count, digitsWithin, extent, idName, naturally, number, share } from "./format.js";
import { chartColours, seriesColour, theme } from "./theme.js";
import { menu } from "./widgets.js";

const RAMP = ["#30306e", "#2a6f97", "#1fa187", "#8fd14f", "#fde725"];
const NOT_FINITE = "#ff00ff";
const PIXELS = 800;
const MOST_SIDE = 200;
const MOST_KEYED = 20;

export class StateMap {
  #drawn = [];

  constructor(element) {
    this.element = element;
  }

  draw({ map, states }, isCompared) {
    const modes = [["value", "best value"], map.greedy && ["policy", "greedy action"], isCompared && ["change", "change"]].filter(Boolean);
    const mode = address.choiceParam("map", modes.map(([name]) => name));
    const inputs = [map, mode, theme()];
    if (inputs.every((input, at) => input === this.#drawn[at])) return;
    this.#drawn = inputs;
    const { cells, columns, rows, note } = layOut(map.state);
    const size = Math.max(2, Math.floor(PIXELS / Math.max(columns, rows)));
    const { colourOf, key } = COLOURINGS[mode](map);
    const places = new Map(cells.map((cell, at) => [String(cell), at]));
    const placeAt = ({ offsetX, offsetY, target }) => places.get(String([Math.floor((offsetY / target.clientHeight) * rows), Math.floor((offsetX / target.clientWidth) * columns)]));
    const digits = digitsWithin(extent(map.value));
    const describe = (at) => `State ${map.state[at]}: best value ${number(map.value[at], digits)}${map.greedy ? `, greedy action ${actionName(map.greedy[at])}` : ""}`;
    const canvas = {
      width: columns * size,
      height: rows * size,
      role: "img",
      "aria-label": "A map of the states. The table beside it has the same values.",
      onpointermove: (event) => (event.target.title = placeAt(event) === undefined ? "" : describe(placeAt(event))),
      onclick: (event) => placeAt(event) !== undefined && address.set({ find: map.state[placeAt(event)], show: null, offset: null }),
    };
    const extra = states > cells.length ? ` These are the first ${count(cells.length)} of ${count(states)}.` : "";
    const content = [menu("Colour by", "map", modes), h("canvas", canvas), h("div", { class: "key" }, key), h("p", { class: "muted" }, `${note}${extra} Click one to find it.`)];
    render(this.element, cells.length > 0 && h("section", { class: "card padded map stack" }, content));
    const context = this.element.querySelector("canvas")?.getContext("2d");
    context?.clearRect(0, 0, columns * size, rows * size);
    const gap = size > 12 ? 2 : 0;
    cells.forEach(([row, column], at) => {
      context.fillStyle = colourOf(at);
      context.fillRect(column * size, row * size, size - gap, size - gap);
      if (size < 56 || !map.greedy) return;
      Object.assign(context, { fillStyle: "#fff", strokeStyle: "#0009", lineWidth: 4, font: `${Math.min(size / 3, 36)}px system-ui`, textAlign: "center", textBaseline: "middle" });
      for (const paint of ["strokeText", "fillText"]) context[paint](actionName(map.greedy[at]).slice(0, 8), (column + 0.5) * size, (row + 0.5) * size, size - 8);
    });
  }
}

/** States that are pairs of small whole numbers lie on their own grid. Any others fill rows, in order. */
function layOut(states) {
  const pairs = states.map((state) => state.match(/^\((-?\d+), (-?\d+)\)$/)?.slice(1).map(Number));
  if (states.length && pairs.every(Boolean)) {
    const [[top, bottom], [left, right]] = [0, 1].map((axis) => extent(pairs.map((pair) => pair[axis])));
    const [rows, columns] = [bottom - top + 1, right - left + 1];
    const cells = pairs.map(([row, column]) => [row - top, column - left]);
    if (Math.max(rows, columns) <= MOST_SIDE) return { cells, rows, columns, note: "A cell for each state (row, column)." };
  }
  const side = Math.ceil(Math.sqrt(states.length)) || 1;
  const columns = side * side === states.length || side < 10 ? side : Math.ceil(side / 5) * 5;
  const cells = states.map((_, at) => [Math.floor(at / columns), at % columns]);
  return { cells, columns, rows: Math.ceil(states.length / columns), note: `A cell for each state, in rows of ${columns}.` };
}

function ramp(part) {
  const at = Math.min(Math.floor(part * (RAMP.length - 1)), RAMP.length - 2);
  const within = part * (RAMP.length - 1) - at;
  const channel = (colour, place) => parseInt(colour.slice(place, place + 2), 16);
  return `rgb(${[1, 3, 5].map((place) => Math.round(channel(RAMP[at], place) * (1 - within) + channel(RAMP[at + 1], place) * within))})`;
}

const actionName = (action) => (action === null ? "none" : idName(action));
const keyItem = (colour, label) => h("span", {}, h("i", { style: { background: colour } }), label);

const COLOURINGS = {
  value({ value }) {
    const range = extent(value);
    const scale = h("span", { class: "scale" }, number(range[0], digitsWithin(range) - 1), h("i", { style: { background: `linear-gradient(to right, ${RAMP})` } }), number(range[1], digitsWithin(range) - 1));
    return {
      colourOf: (at) => (Number.isFinite(value[at]) ? ramp(share(value[at], range)) : NOT_FINITE),
      key: [scale, !value.every(Number.isFinite) && keyItem(NOT_FINITE, "NaN or ∞")],
    };
  },
  policy({ greedy }) {
    const actions = [...new Set(greedy)].sort(naturally);
    const places = new Map(actions.map((action, at) => [action, at]));
    return { colourOf: (at) => seriesColour(places.get(greedy[at])), key: actions.slice(0, MOST_KEYED).map((action, at) => keyItem(seriesColour(at), actionName(action))) };
  },
  change({ change, turned }) {
    const kinds = [[chartColours().grid, "same"], [seriesColour(0), "values changed"], [seriesColour(1), "greedy action changed"]];
    return { colourOf: (at) => kinds[turned[at] ? 2 : change[at] === -1 ? 0 : 1][0], key: kinds.map((kind) => keyItem(...kind)) };
  },
};
