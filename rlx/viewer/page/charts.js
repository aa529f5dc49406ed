// Draw the curves with BokehJS. It is handed numbers alone: titles, legends and tooltips are the page's own text.

const LAST_STEP = Math.max(1, ...DATA.runs.map((run) => run.last));
const ALL_STEPS = { start: -0.015 * LAST_STEP, end: 1.015 * LAST_STEP };
const MOST_DOTS = 30;
const MOST_IN_TIP = 12;

const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const charts = new Map();
let stepsInView = ALL_STEPS;

/** Write a tick as briefly as it can be. Bokeh's own format gives 2e-4 as 2.000e-4, and 0 beside it as 0.000e+0. */
function tickText(tick) {
  const value = Number(tick.toPrecision(9));
  const isFar = value && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e6);
  return (isFar ? value.toExponential() : String(value)).replace(/^-/, "−");
}

class Chart {
  constructor(metric, curves) {
    Object.assign(this, { metric, curves, value: el("b.value"), canvas: el("div.canvas") });
    const remove = () => choose({ metrics: state.metrics.filter((other) => other !== metric) });
    const close = el("button.close", { onclick: remove, ariaLabel: `Remove ${metric.title}` }, "×");
    const [, words, unit] = metric.title.match(/^(.*?)( \([^()]*\))?$/s);
    const title = el("h2", { title: metric.name }, words, unit && el("span.name", {}, unit));
    this.element = el("figure.card", {}, el("figcaption", {}, title, this.value, close), this.canvas);

    const zoom = new Bokeh.BoxZoomTool({ dimensions: "both" });
    this.plot = Bokeh.Plotting.figure({
      x_range: new Bokeh.Range1d(stepsInView),
      y_range: new Bokeh.Range1d({ start: 0, end: 1 }),
      sizing_mode: "stretch_both",
      tools: [zoom],
      active_drag: zoom,
      toolbar_location: null,
      context_menu: null,
      background_fill_color: null,
      border_fill_color: css("--card"),
      outline_line_color: null,
      min_border_left: 48,
      min_border_bottom: 24,
      min_border_right: 14,
    });
    this.styleAxes();
    this.addLayers();
    this.plot.x_range.change.connect(() => zoomTo(this.plot.x_range));
    this.canvas.onpointerdown = (event) => (this.pressed = event);
    this.canvas.onclick = (event) => this.click(event);
    this.canvas.ondblclick = () => {
      zoomOut();
      choose(this.beforeClick); // Its first click was not meant to choose a step.
    };
    this.canvas.onpointermove = (event) => this.hover(event);
    this.canvas.onpointerleave = (event) => tip(event);
  }

  styleAxes() {
    for (const axis of [...this.plot.xaxes, ...this.plot.yaxes]) {
      axis.setv({
        axis_line_color: null,
        major_tick_line_color: null,
        minor_tick_line_color: null,
        major_tick_out: 0,
        minor_tick_out: 0,
        major_label_text_color: css("--muted"),
        major_label_text_font: css("--sans"),
        major_label_text_font_size: "11px",
      });
      axis.ticker.desired_num_ticks = 4;
      axis.formatter.doFormat = (ticks) => ticks.map(tickText);
    }
    this.plot.xaxes[0].ticker.min_interval = 1;
    this.plot.xgrid.grid_line_color = null;
    this.plot.ygrid.grid_line_color = css("--grid");
  }

  /** Make one renderer for each kind of mark, so that a hundred lines cost little more than one. */
  addLayers() {
    this.layers = {};
    const layer = (name, glyph, columns, fixed) => {
      const source = new Bokeh.ColumnDataSource({ data: Object.fromEntries(columns.map((column) => [column, []])) });
      this.plot[glyph]({
        source,
        ...Object.fromEntries(columns.map((column) => [column, { field: column }])),
        ...fixed,
      });
      this.layers[name] = (marks) => {
        source.data = Object.fromEntries(columns.map((column) => [column, marks.map((mark) => mark[column])]));
      };
    };
    layer("bands", "patches", ["xs", "ys", "fill_color", "fill_alpha"], { line_color: null });
    layer("lines", "multi_line", ["xs", "ys", "line_color", "line_alpha", "line_width", "line_dash"], {
      line_join: "round",
    });
    layer("points", "scatter", ["x", "y", "marker", "size", "fill_color", "line_color"], { line_width: 1.5 });
    layer("labels", "text", ["x", "y", "text"], {
      x_offset: 4,
      text_baseline: "top",
      text_color: css("--muted"),
      text_font: css("--sans"),
      text_font_size: "11px",
    });
    this.cursor = new Bokeh.Span({ dimension: "height", line_color: css("--ink"), line_alpha: 0.55 });
    this.plot.add_layout(this.cursor);
  }

  /** Draw the means and their bands, the runs that are in no mean, and the chosen run's own steps. */
  draw(own) {
    const [bands, lines, points, means, others] = [[], [], [], [], []];
    const stroke = ({ x, y }, colour, width, alpha, dashes = []) =>
      lines.push({
        xs: x,
        ys: y,
        line_color: colour,
        line_width: width,
        line_alpha: alpha,
        line_dash: dashes.join(" "),
      });
    const point = (x, y, colour, marker = "circle", size = 3.5) =>
      points.push({ x, y, marker, size, fill_color: colour, line_color: colour });
    const chosen = DATA.lines[state.run.line];
    const shown = DATA.lines.filter((line) => !state.hidden.includes(line));
    const colourOf = (line) => css(line === chosen && line.colour === null ? "--muted" : colourName(line));
    if (shown.includes(chosen)) {
      stroke(own, colourOf(chosen), 1, 0.35);
      others.push(own.y);
    }
    const depth = (line) => (line === chosen ? 2 : line.colour === null ? 0 : 1);
    for (const line of shown.sort((a, b) => depth(a) - depth(b))) {
      const [curve, colour] = [this.curves[DATA.lines.indexOf(line)], colourOf(line)];
      const banded = [...curve.x.keys()].filter((at) => curve.low[at] !== null && depth(line));
      const outline = (there, back) => [...banded.map((at) => there[at]), ...banded.map((at) => back[at]).reverse()];
      const band = { xs: outline(curve.x, curve.x), ys: outline(curve.low, curve.high) };
      if (banded.length) bands.push({ ...band, fill_color: colour, fill_alpha: shown.length > 7 ? 0.07 : 0.15 });
      stroke(curve, colour, depth(line) ? 2 : 1, depth(line) ? 1 : 0.5, line.dashes);
      const hasDots = curve.x.length === 1 || (this.metric.name.startsWith("eval/") && curve.x.length <= MOST_DOTS);
      if (hasDots && depth(line)) curve.x.forEach((x, at) => point(x, curve.y[at], colour));
      const hasDiverged = line.runs.every((run) => run.status === "diverged");
      if (hasDiverged && curve.x.length) point(curve.x.at(-1), curve.y.at(-1), colour, "x", 10);
      (hasDiverged ? others : means).push(curve.y, band.ys);
      for (const run of curve.alone) {
        stroke(run, colour, 0.8, 0.9);
        point(run.x.at(-1), run.y.at(-1), colour, ...(run.status === "diverged" ? ["x", 9] : ["circle", 2]));
        others.push(run.y);
      }
    }
    const { start, end } = (this.heights = heights(means.flat(), others.flat()));
    const forks = DATA.runs.filter((run) => shown.includes(DATA.lines[run.line])).flatMap((run) => run.events);
    const forkSteps = [...new Set(forks.filter((event) => event.kind === "fork").map((event) => event.step))];
    for (const step of forkSteps) stroke({ x: [step, step], y: [start, end] }, css("--muted"), 1, 1, [4, 3]);
    for (const { step } of state.run.events.filter((event) => event.kind === "advice")) {
      point(step, end - 0.035 * (end - start), css("--caution"), "inverted_triangle", 7);
    }
    this.plot.y_range.setv(this.heights);
    this.layers.bands(bands);
    this.layers.lines(lines.filter((line) => line.xs.length));
    this.layers.points(points);
    this.layers.labels(forkSteps.map((x) => ({ x, y: end, text: "fork" })));
  }

  markStep(own) {
    const at = nearest(own.x, state.step);
    this.cursor.location = state.step;
    const where = at >= 0 && own.x[at] !== state.step && el("span.name", {}, ` at ${Math.round(own.x[at])}`);
    fill(this.value, number(own.y[at]), where);
    this.value.title = `The value of ${state.run.id}`;
  }

  /** Return the step under the pointer, and each line's nearest point, with the nearest line first. */
  under(event) {
    const { x_scale, y_scale } = this.view.frame;
    const box = this.canvas.getBoundingClientRect();
    const step = Math.max(0, Math.min(LAST_STEP, Math.round(x_scale.invert(event.clientX - box.left))));
    const found = DATA.lines.flatMap((line, place) => {
      const [curve, at] = [this.curves[place], nearest(this.curves[place].x, step)];
      if (at < 0 || state.hidden.includes(line)) return [];
      return { line, curve, at, pixels: Math.abs(y_scale.compute(curve.y[at]) - (event.clientY - box.top)) };
    });
    return { step, found: found.sort((a, b) => a.pixels - b.pixels) };
  }

  click(event) {
    const isDrag = Math.hypot(event.clientX - this.pressed.clientX, event.clientY - this.pressed.clientY) > 4;
    if (isDrag || event.detail > 1) return;
    this.beforeClick = { step: state.step, run: state.run };
    const { step, found } = this.under(event);
    const near = found.filter(({ pixels }) => pixels < 8).map(({ line }) => line);
    const stays = !near.length || near.includes(DATA.lines[state.run.line]);
    choose({ step, run: stays ? state.run : likeChosen(near[0]) });
  }

  hover(event) {
    if (!this.view || event.buttons) return tip(event);
    const { step, found } = this.under(event);
    const listed = found.slice(0, MOST_IN_TIP).sort((a, b) => b.curve.y[b.at] - a.curve.y[a.at]);
    const rows = listed.map(({ line, curve, at }) => {
      const band = curve.low[at] !== null && `${number(curve.low[at])} to ${number(curve.high[at])}`;
      const about = [band, curve.x[at] !== step && `at ${Math.round(curve.x[at])}`, ...curve.remarks].filter(Boolean);
      const cells = [
        [swatch(line), line.name],
        el("b", {}, number(curve.y[at])),
        el("span.name", {}, about.join(", ")),
      ];
      return el(
        "tr",
        {},
        cells.map((cell) => el("td", {}, cell)),
      );
    });
    const more = found.length > listed.length && el("div.name", {}, `and ${found.length - listed.length} farther away`);
    tip(event, el("b", {}, `${this.metric.title}, step ${step}`), el("table", {}, rows), more);
  }
}

/** Choose the y range. As in `rlx plot`, a run that blew up leaves it, and so flattens no other line. */
function heights(means, others) {
  const reach = 3 * means.reduce((most, y) => Math.max(most, Math.abs(y)), 0) || Infinity;
  const values = [...means, ...others.filter((y) => Math.abs(y) <= reach)];
  const [low, high] = values.length ? [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b))) : [0, 1];
  const margin = 0.07 * (high - low || Math.abs(high) || 1);
  return { start: low - margin, end: high + margin };
}

/** Show the same steps in every chart. */
function zoomTo({ start, end }) {
  if (start === stepsInView.start && end === stepsInView.end) return;
  stepsInView = { start, end };
  for (const chart of charts.values()) chart.plot.x_range.setv(stepsInView);
}

function zoomOut() {
  zoomTo(ALL_STEPS);
  for (const chart of charts.values()) chart.plot.y_range.setv(chart.heights);
}

function dropCharts(isDropped) {
  for (const [metric, chart] of charts) {
    if (!isDropped(metric)) continue;
    chart.view.remove();
    chart.element.remove();
    charts.delete(metric);
  }
}

async function showCharts() {
  const { run, hidden, metrics } = state;
  const [own, ...curves] = await Promise.all([run.curves, ...metrics].map(({ packed }) => unpack(packed)));
  dropCharts((metric) => !metrics.includes(metric));
  metrics.forEach((metric, place) => {
    if (!charts.has(metric)) charts.set(metric, new Chart(metric, curves[place]));
    const [chart, series] = [charts.get(metric), own[DATA.metrics.indexOf(metric)]];
    if ($("charts").children[place] !== chart.element)
      $("charts").insertBefore(chart.element, $("charts").children[place]);
    if (chart.drawn?.run !== run || chart.drawn.hidden !== hidden) chart.draw(series);
    chart.drawn = { run, hidden };
    chart.markStep(series);
  });
  // Nothing waits for `view.ready`, which may never settle if one repaint overtakes another.
  const show = async (chart) => (chart.view ??= await Bokeh.Plotting.show(chart.plot, chart.canvas));
  await Promise.all([...charts.values()].map(show));
}

function showMetricChoice() {
  const unused = DATA.metrics.filter((metric) => !state.metrics.includes(metric));
  const options = unused.map((metric) => new Option(metric.name, DATA.metrics.indexOf(metric)));
  fill($("add-metric"), new Option("Add a metric…", ""), options);

  const span = state.run.curves.window;
  const faint = `Faint line: the chosen run, ${span > 1 ? `over spans of ${span} steps` : "at every step"}.`;
  const training = state.metrics.filter((metric) => !metric.name.startsWith("eval/"));
  // Each sentence comes once, and names its charts unless it holds for all.
  const sentences = [...new Set(state.metrics.flatMap((metric) => metric.notes))].map((note) => {
    const some = state.metrics.filter((metric) => metric.notes.includes(note));
    const isTraining = some.length === training.length && some.every((metric) => training.includes(metric));
    const which = isTraining ? "training metrics" : some.map((metric) => metric.title).join(", ");
    return some.length === state.metrics.length ? note : `${note.slice(0, -1)} (${which}).`;
  });
  fill($("small-print"), [...sentences, DATA.metrics.length ? faint : "Nothing has been measured yet."].join(" "));
}
