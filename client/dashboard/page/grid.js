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
    const context = canvas.getContext("2d");
    context.imageSmoothingEnabled = false;
    context.drawImage(this.#cells(), 0, 0, canvas.width, canvas.height);
    if (x(1) < 4) return;
    for (let column = 1; column < COLUMNS; column++)
      context.clearRect(x(column) - 1, 0, 1, canvas.height);
  }

  // Returns an image with one pixel for each cell. Stretching it is much quicker than filling
  // thousands of rectangles.
  #cells() {
    const shades = new Uint8Array(COLUMNS * this.#workers.length);
    this.#workers.forEach(({ events }, row) => {
      for (const event of events) {
        const column = this.#columnOf(event);
        const cell = row * COLUMNS + column;
        if (column >= 0) shades[cell] = Math.max(shades[cell], this.#shadeOf(event));
      }
    });
    const palette = SHADES.map((shade) =>
      Number.parseInt(`${color(`cell-${shade}`).slice(1)}ff`, 16),
    );
    const image = new ImageData(COLUMNS, this.#workers.length);
    const pixels = new DataView(image.data.buffer);
    for (let cell = 0; cell < shades.length; cell++)
      pixels.setUint32(4 * cell, palette[shades[cell]]);
    const cells = new OffscreenCanvas(image.width, image.height);
    cells.getContext("2d").putImageData(image, 0, 0);
    return cells;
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
