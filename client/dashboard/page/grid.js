// Draws workers' recent rounds on a canvas: a row for each worker, and a cell for each round.
import { COLUMNS, TROUBLES } from "./attendance.js";
import { byId, color, element, fill } from "./dom.js";
import { count, duration, short, whole } from "./format.js";

// A cell that holds several events takes the shade that is latest in this list.
const SHADES = ["none", "0", "1", "2", "3", "uncounted", "not-finite", "missed"];
const DELAY_SHADES = 4;

export class Grid {
  #workers = [];
  #view = null;

  constructor(canvas) {
    this.canvas = canvas;
    canvas.addEventListener("pointermove", (event) => this.#explain(event));
    canvas.addEventListener("pointerleave", () => {
      byId("tooltip").hidden = true;
    });
  }

  // `view` has the `attendance`, the `width` in pixels, and the delay that gets the `darkest` shade.
  draw(workers, view, height) {
    this.#workers = workers;
    this.#view = view;
    const { canvas } = this;
    canvas.style.height = `${height}px`;
    canvas.width = Math.round(view.width * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    const x = (column) => Math.round((column * canvas.width) / COLUMNS);
    const y = (row) => Math.round((row * canvas.height) / workers.length);
    const context = canvas.getContext("2d");
    workers.forEach((worker, row) => {
      const shades = new Uint8Array(COLUMNS);
      for (const event of worker.events) {
        const column = this.#columnOf(event);
        shades[column] = Math.max(shades[column], this.#shadeOf(event));
      }
      // Neighbors of one shade are filled together, which saves most of the work for a large grid.
      for (let start = 0, end = 1; end <= COLUMNS; end++) {
        if (shades[end] === shades[start]) continue;
        context.fillStyle = color(`cell-${SHADES[shades[start]]}`);
        context.fillRect(x(start), y(row), x(end) - x(start), Math.max(y(row + 1) - y(row), 1));
        start = end;
      }
    });
    if (x(1) < 4) return;
    for (let column = 1; column < COLUMNS; column++)
      context.clearRect(x(column) - 1, 0, 1, canvas.height);
  }

  #columnOf({ round }) {
    const { firstRound, roundsPerColumn } = this.#view;
    return Math.floor((round - firstRound) / roundsPerColumn);
  }

  #shadeOf(event) {
    if (TROUBLES.has(event.what)) return SHADES.indexOf(TROUBLES.get(event.what).shade);
    const share = (this.#view.attendance.delayOf(event) ?? 0) / this.#view.darkest;
    return 1 + Math.min(Math.floor(share * (DELAY_SHADES - 1)), DELAY_SHADES - 1);
  }

  // Says what the cell under the pointer stands for.
  #explain({ offsetX, offsetY, clientX, clientY }) {
    const row = Math.floor((offsetY / this.canvas.clientHeight) * this.#workers.length);
    const column = Math.floor((offsetX / this.canvas.clientWidth) * COLUMNS);
    const worker = this.#workers[row];
    if (!worker) return;
    const [event] = worker.events
      .filter((each) => this.#columnOf(each) === column)
      .sort((a, b) => this.#shadeOf(b) - this.#shadeOf(a));
    const tooltip = byId("tooltip");
    fill(tooltip, element("strong", short(worker.name)), element("p", describe(event)));
    tooltip.hidden = false;
    tooltip.style.left = `${Math.min(clientX + 12, innerWidth - 290)}px`;
    tooltip.style.top = `${clientY - tooltip.offsetHeight - 8}px`;
  }
}

function describe(event) {
  if (!event) return "no contribution";
  const parts = [`round ${whole(event.round)}: ${event.what.replace("_", " ")}`];
  if (event.lateness !== null) parts.push(`after ${duration(event.lateness)}`);
  if (event.staleness > 0) parts.push(`${count(event.staleness, "version")} behind`);
  return parts.join(", ");
}

// Returns the key to the grid's colors.
export function legend({ attendance, darkest }) {
  const entry = (text, ...shades) => {
    const swatches = shades.map(() => element("i"));
    for (const [i, shade] of shades.entries())
      swatches[i].style.background = `var(--cell-${shade})`;
    return element("span", swatches, text);
  };
  const scale = attendance.asynchronous
    ? `fresh to ${count(darkest, "version")} behind`
    : `on time to ${duration(darkest)} late`;
  return [
    entry(scale, ...SHADES.slice(1, 1 + DELAY_SHADES)),
    entry("not counted", "uncounted"),
    entry("NaN", "not-finite"),
    entry("missed", "missed"),
  ];
}
