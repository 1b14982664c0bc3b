// The notebook's figures. Their labels were made safe for Plotly when they were built.

const chartCards = h("div.stack");
const MEASURES = ["measurements", "time", "money"];
let measure = MEASURES[0];

function purge(element) {
  for (const plot of element.querySelectorAll(".js-plotly-plot")) Plotly.purge(plot);
}

function draw(into, { data, layout, caption }, clickable = true) {
  purge(into);
  if (!data) return fill(into, quiet(caption));
  const onlyBars = data.every((trace) => trace.orientation === "h");
  const height = onlyBars ? 110 + 30 * layout.yaxis.tickvals.length : 380;
  const plot = h(layout.xaxis2 ? "div.plot.panels" : "div.plot", { style: `height: ${height}px` });
  fill(into, h("div.wide", plot), caption && quiet(caption));
  const look = {
    height,
    paper_bgcolor: "rgba(0,0,0,0)",
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must be able to scroll past it
    margin: { l: 56, r: 16, t: 30, b: 48 },
    font: { family: getComputedStyle(into).fontFamily, color: "#39434e" },
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom" },
  };
  const [traces, own] = structuredClone([data, layout]);
  whenNear(plot, () => {
    if (!window.Plotly) document.head.append(h("script", page.plotly)); // the policy has its hash
    Plotly.newPlot(plot, traces, { ...own, ...look }, { responsive: true, displayModeBar: false });
    plot.on("plotly_click", ({ points: [{ customdata }] }) => {
      if (clickable && typeof customdata === "string") choose(customdata, { reveal: true });
    });
  });
}

// Drawing is slow, so it waits until the chart is about to be seen, or printed.
function whenNear(element, act) {
  const now = () => {
    observer.disconnect();
    removeEventListener("beforeprint", now);
    if (element.isConnected) act();
  };
  const observer = new IntersectionObserver((seen) => seen.at(-1).isIntersecting && now(), { rootMargin: "300px" });
  observer.observe(element);
  addEventListener("beforeprint", now);
}

function addChart(id, title, chart) {
  const body = h("div");
  chartCards.append(card(id, title, body));
  draw(body, chart);
}

function addProgress(id, title, key, before) {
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
    const warning = "Most dots were only screened, so one above the line is no proof of a faster kernel. Click a mark to see its kernel.";
    addProgress("progress", "Progress", `progress ${place}`, view.subject.best && quiet(warning));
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
  const columns = [["Campaign", (each) => each.name, "name"], ...RESULT];
  return [table(columns, [...of(page.about.name, page.subjects), ...theirs]), quiet("Each campaign timed its own baselines. Their kernels were not timed side by side.")];
}
