// Builds elements, and brings a part of the page up to date. No text is ever parsed as HTML.

const SVG_TAGS = new Set(["svg", "path", "line"]);
const LIVE_PROPERTIES = ["value", "checked", "indeterminate"];

/** An element. `on...` are handlers, `style` is an object, and a null or false property or child is left out. */
export function h(tag, properties, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  node.append(...nodesOf(children));
  assign(node, properties ?? {});
  return node;
}

/** Gives `parent` these children, reusing those that it has, so that focus, selection and scrolling survive. */
export function render(parent, ...children) {
  update(parent, nodesOf(children));
}

function nodesOf(children) {
  const given = children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
  return given.map((child) => (child instanceof Node ? child : document.createTextNode(child)));
}

function assign(node, properties) {
  const before = node.given ?? {};
  node.given = properties;
  for (const name of new Set([...Object.keys(before), ...Object.keys(properties)])) {
    const value = properties[name];
    if (name.startsWith("on")) node[name] = value ?? null;
    else if (LIVE_PROPERTIES.includes(name)) {
      const isTyping = node === document.activeElement && ["search", "number"].includes(node.type) && value === before[name];
      if (!isTyping && node[name] !== value) node[name] = value ?? "";
    } else if (name === "style") {
      // The content security policy forbids the style attribute, but not the style object.
      for (const key of Object.keys({ ...before.style, ...value })) node.style.setProperty(key, value?.[key] ?? "");
    } else if (name === "key" || value === before[name]) continue;
    else if (value == null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
}

function update(parent, wanted) {
  const identity = (node) => `${node.nodeName} ${node.given?.key ?? ""}`;
  const spare = Map.groupBy([...parent.childNodes].reverse(), identity);
  const nodes = wanted.map((fresh) => {
    const old = spare.get(identity(fresh))?.pop();
    if (!old) return fresh;
    if (old.nodeType === Node.TEXT_NODE) {
      if (old.data !== fresh.data) old.data = fresh.data;
    } else {
      update(old, [...fresh.childNodes]);
      assign(old, fresh.given);
    }
    return old;
  });
  for (const unused of [...spare.values()].flat()) unused.remove();
  let place = parent.firstChild;
  for (const node of nodes) {
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
  }
}
