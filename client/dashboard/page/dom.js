// Builds the page's elements. A string only ever becomes a text node, so no name can become HTML.

export const byId = (id) => document.getElementById(id);

// Returns a new element. `kind` is a tag name followed by any classes, as in "p muted". Children
// that are false, null or undefined are left out.
export function element(kind, ...children) {
  const [tag, ...classes] = kind.split(" ");
  const node = document.createElement(tag);
  if (classes.length > 0) node.className = classes.join(" ");
  node.append(...present(children));
  return node;
}

// Returns an element that keeps `text` to one line, and shows all of it under the pointer.
export function clipped(kind, text) {
  return Object.assign(element(`${kind} clipped`, text), { title: text });
}

// Returns a bar that is filled to `share`. `level` may be empty, or a class that colors it.
export function meter(share, level) {
  const filled = element("div");
  filled.style.width = `${(100 * Math.min(share, 1)).toFixed(1)}%`;
  return element(`div meter ${level}`, filled);
}

// Makes `parent` look as if it had these children. Nodes are changed in place where they can be, so
// that an update does not take away a click, the focus or a selection.
export function fill(parent, ...children) {
  const wanted = [...element("div", ...children).childNodes];
  wanted.forEach((node, i) => {
    const old = parent.childNodes[i];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (node.hasChildNodes() && old.cloneNode().isEqualNode(node.cloneNode()))
      fill(old, ...node.childNodes);
    else old.replaceWith(node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

// Makes these existing nodes the children of `parent`, and moves none if they already are.
export function arrange(parent, nodes) {
  const now = parent.children;
  if (now.length !== nodes.length || nodes.some((node, i) => node !== now[i]))
    parent.replaceChildren(...nodes);
}

// Shows a filter box only for a long list, and returns the items whose names have its text.
export function filtered(input, items, longList) {
  const text = input.value.trim().toLowerCase();
  input.hidden = items.length <= longList && text === "";
  return items.filter((item) => item.name.toLowerCase().includes(text));
}

export const darkScheme = matchMedia("(prefers-color-scheme: dark)");
const colors = new Map();

// Returns the value of one of style.css's colors, for a canvas.
export function color(name) {
  const key = `${darkScheme.matches} ${name}`;
  if (!colors.has(key))
    colors.set(key, getComputedStyle(document.documentElement).getPropertyValue(`--${name}`));
  return colors.get(key);
}

function present(children) {
  return children.flat(2).filter((child) => child !== false && child != null);
}
