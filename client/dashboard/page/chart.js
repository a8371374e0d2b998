// Draws one curve with uPlot: a line through the means of its buckets, and a band over their ranges.
import { color, element, fill } from "./dom.js";
import { number, short, whole } from "./format.js";

const FONT = "11px system-ui, sans-serif";
const charts = new WeakMap();
// Only the charts in view are drawn, so that hundreds of metrics cost no more than a few.
const visibility = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) charts.get(target).setVisible(isIntersecting);
});

export class Chart {
  #reading = element("span");
  #area = element("div plot");
  #plot = null;
  #isVisible = false;
  #content = null;
  #buckets = null;
  // Turns a plotted coordinate back into a value.
  #valueAt = null;

  constructor(name) {
    const title = Object.assign(element("span clipped", short(name)), { title: name });
    this.node = element("figure", element("figcaption pair", title, this.#reading), this.#area);
    charts.set(this.node, this);
    visibility.observe(this.node);
  }

  // `content` has the `latest` value, the `first` and `last` rounds to draw, whether to use a `log`
  // scale, and a function that returns the `buckets`.
  show(content) {
    this.#content = content;
    this.#showReading();
    if (this.#isVisible) this.#draw();
  }

  setVisible(isVisible) {
    this.#isVisible = isVisible;
    if (isVisible) this.#draw();
  }

  destroy() {
    visibility.unobserve(this.node);
    this.#plot?.destroy();
  }

  #draw() {
    const { log } = this.#content;
    this.#buckets = this.#content.buckets();
    const { rounds, means, lows, highs } = this.#buckets;
    // uPlot finds no ticks for values near a double's limits, so it gets them scaled to about 1.
    const largest = Math.max(0, ...[...lows, ...highs].map(Math.abs));
    const unit = largest < 1e-300 ? 1 : 10 ** Math.floor(Math.log10(largest));
    const place = (value) => {
      if (value === null || (log && value <= 0)) return null;
      return log ? Math.log10(value) : value / unit;
    };
    this.#valueAt = (y) => (log ? 10 ** y : y * unit);
    const size = { width: this.#area.clientWidth, height: this.#area.clientHeight };
    this.#plot ??= new uPlot({ ...size, ...this.#options() }, [], this.#area);
    if (size.width !== this.#plot.width) this.#plot.setSize(size);
    this.#plot.setData([rounds, highs.map(place), lows.map(place), means.map(place)]);
  }

  #options() {
    const axis = {
      font: FONT,
      stroke: () => color("muted"),
      ticks: { show: false },
      grid: { stroke: () => color("line"), width: 1 },
    };
    const edge = { width: 0, points: { show: false } };
    const wholeSteps = Array.from(
      { length: 48 },
      (_, i) => [1, 2, 5][i % 3] * 10 ** Math.floor(i / 3),
    );
    return {
      legend: { show: false },
      padding: [8, 22, 0, 0],
      cursor: { y: false, drag: { x: false }, points: { show: false }, sync: { key: "rounds" } },
      scales: {
        x: { time: false, range: () => [this.#content.first, this.#content.last] },
        y: { range: (_, low, high) => padded(low ?? 0, high ?? 1) },
      },
      axes: [
        {
          ...axis,
          size: 24,
          gap: 4,
          space: 64,
          incrs: wholeSteps,
          grid: { show: false },
          values: (_, xs) => xs.map(whole),
        },
        { ...axis, size: 54, space: 26, values: (_, ys) => ys.map((y) => this.#label(y)) },
      ],
      series: [
        {},
        edge,
        edge,
        {
          stroke: () => color("accent"),
          width: 1.75,
          points: { size: 5, space: 12, fill: () => color("accent") },
        },
      ],
      bands: [{ series: [1, 2], fill: () => color("band") }],
      hooks: { draw: [() => this.#markBroken()], setCursor: [() => this.#showReading()] },
    };
  }

  #label(y) {
    const value = this.#valueAt(y);
    return Number.isFinite(value) ? number(value, this.#content.log ? 2 : 4) : "";
  }

  // Draws a red stripe wherever a value was NaN or infinite.
  #markBroken() {
    const { ctx, bbox } = this.#plot;
    ctx.save();
    ctx.fillStyle = color("bad");
    ctx.globalAlpha = 0.5;
    for (const round of this.#buckets.broken) {
      const x = this.#plot.valToPos(round, "x", true);
      ctx.fillRect(x - devicePixelRatio, bbox.top, 2 * devicePixelRatio, bbox.height);
    }
    ctx.restore();
  }

  // Shows the value under the pointer, or else the latest.
  #showReading() {
    const index = this.#plot?.cursor.idx;
    const round = this.#buckets?.rounds[index];
    const value = round === undefined ? this.#content.latest : (this.#buckets.means[index] ?? NaN);
    fill(
      this.#reading,
      round !== undefined && element("span muted", `round ${whole(round)}: `),
      element(Number.isFinite(value) ? "span" : "span flagged bad", number(value)),
    );
  }
}

function padded(low, high) {
  const margin = Math.max((high - low) * 0.06, Math.abs(high) * 2e-3) || 1;
  return [low >= 0 ? Math.max(low - margin, 0) : low - margin, high + margin];
}
