// The notebook's figures. Their labels were made safe for Plotly when they were built.

const chartCards = h("div.stack");
const MEASURES = ["measurements", "time", "money"];
let measure = MEASURES[0];

function purge(element) {
  for (const plot of element.querySelectorAll(".js-plotly-plot")) Plotly.purge(plot);
}

// `into` must be on the page, since Plotly takes its width.
function draw(into, { data, layout, caption }, clickable = true) {
  purge(into);
  if (!data) return fill(into, quiet(caption));
  const plot = h(layout.xaxis2 ? "div.plot.panels" : "div.plot");
  fill(into, h("div.wide", plot), caption && quiet(caption));
  const look = {
    height: 380,
    margin: { l: 56, r: 16, t: 30, b: 48 },
    font: { family: getComputedStyle(into).fontFamily, color: "#39434e" },
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom" },
  };
  const [traces, own] = structuredClone([data, layout]);
  Plotly.newPlot(plot, traces, { ...own, ...look }, { responsive: true, displayModeBar: false });
  plot.on("plotly_click", ({ points: [{ customdata }] }) => {
    if (clickable && typeof customdata === "string") choose(customdata, { reveal: true });
  });
}

function addChart(id, title, chart) {
  const body = h("div");
  chartCards.append(card(id, title, body));
  draw(body, chart);
}

function addProgress(id, title, key, ...before) {
  const known = MEASURES.filter((by) => charts[`${key} ${by}`]);
  const { parts, open } = tabs(known.map((by) => `By ${by}`), (name, panel) => {
    measure = name.slice(3);
    draw(panel, charts[`${key} ${measure}`], id === "progress");
  });
  chartCards.append(card(id, title, before, known.length > 0 && parts));
  if (known.length) open(`By ${known.includes(measure) ? measure : known[0]}`);
}

function showCharts() {
  const { task } = view.subject;
  const place = page.subjects.indexOf(view.subject);
  purge(chartCards);
  fill(chartCards);
  if (place < page.about.charted) {
    addProgress("progress", "Progress", `progress ${place}`, quiet("Most dots were only screened, so one above the line is no proof of a faster kernel. Click a mark to see its kernel."));
    addChart("roofline", "Roofline", charts[`roofline ${place}`]);
  } else {
    chartCards.append(card("progress", "Progress and roofline", h("p.notice", "The report had no room for these charts. One with ", h("code", `--task ${task}`), " has them.")));
  }
  if (charts[`devices ${task}`]) addChart("devices", "Devices and languages", charts[`devices ${task}`]);
  if (page.other) addProgress("comparison", `Beside ${page.other.name}`, `comparison ${task}`, comparisonTable(task));
}

function comparisonTable(task) {
  const of = (name, subjects) => subjects.filter((each) => each.task === task).map((each) => ({ ...each, name }));
  const theirs = of(page.other.name, page.other.subjects);
  if (!theirs.length) return quiet("That campaign does not have this task.");
  const columns = [["Campaign", (each) => each.name, "name"], ["Device", (each) => each.device, "name"], ...RESULT];
  return [table(columns, [...of(page.about.name, page.subjects), ...theirs]), quiet("Each campaign timed its own baselines. Their kernels were not timed side by side.")];
}
