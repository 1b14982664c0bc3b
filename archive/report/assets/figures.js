// How numbers are worded. A speed-up never appears without the depth of its check.

const BASELINES = { eager: "eager PyTorch", compile: "torch.compile", original: "the original, by your harness" };
const DEPTHS = {
  confirm: ["confirmed", "Checked in full again, in a new process and under new seeds, and timed in a longer race."],
  full: ["checked", "Checked in full and timed beside the baselines, but not confirmed."],
  screen: ["screened", "Only screened: two inputs and one short race. It may be wrong, and its figures are rough."],
  outdated: ["outdated", "Last measured before its device's driver, compiler or PyTorch changed."],
};

const count = (n) => (n == null ? "" : n.toLocaleString("en-US"));
const counted = (n, one, many = `${one}s`) => `${count(n)} ${n === 1 ? one : many}`;
const times = (x) => (x == null ? "" : `${x < 0.095 ? x.toPrecision(2) : x.toFixed(2)}×`);
const ms = (x) => (x == null ? "" : `${Number(x.toPrecision(4))} ms`);
const percent = (x) => (x == null ? "" : `${Math.round(100 * x)}%`);
const dollars = (x) => (x == null ? "" : `$${x.toLocaleString("en-US", { minimumFractionDigits: 2, maximumFractionDigits: x < 1 ? 4 : 2 })}`);
const moment = (seconds) => new Date(1000 * seconds).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
const spoken = (name) => name.replaceAll("_", " ");
const cellOf = (kernel) => page.axes.map((axis, at) => [axis.name, axis.levels[kernel.cell[at]]]);
const wasBusy = (record) => record?.facts.some(([name, value]) => name === "busy_machine" && value);
const language = (name) => page.about.languages[name] ?? name;

function duration(seconds) {
  if (seconds < 100) return `${Number(seconds.toPrecision(2))} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// Rounded outward, so that it claims no more than was measured.
function interval(low, high) {
  const top = high == null ? "∞" : (Math.ceil(100 * high - 1e-9) / 100).toFixed(2);
  return `${(Math.floor(100 * low + 1e-9) / 100).toFixed(2)} to ${top}`;
}

// A kernel whose confirmation found no gain keeps its cell, and is not called confirmed.
function depthOf(kernel) {
  if (kernel.outdated) return "outdated";
  return kernel.depth === "confirm" && !(kernel.speedup_low > 1) ? "full" : kernel.depth;
}

function badge(kernel) {
  if (kernel.reason && kernel.reason !== "ok") return h("span.badge.rejected", spoken(kernel.reason));
  if (kernel.mutator === "baseline") return h("span.badge", "baseline");
  const [name, meaning] = DEPTHS[depthOf(kernel)];
  return h(`span.badge.${name}`, { title: meaning }, name);
}

function isUnclear(kernel) {
  return kernel.mutator !== "baseline" && kernel.speedup >= 1 && !(kernel.speedup_low > 1);
}

function doubt(kernel) {
  return isUnclear(kernel) && h("span.badge.screened", { title: "Its 99% interval reaches down to 1 or less." }, "no clear gain");
}

// A summary's best, in the terms of a kernel. Only a full check can win the title.
function asKernel(best) {
  const speedup = Math.min(...Object.values(best.speedup));
  const speedup_low = Math.min(...Object.values(best.interval).map(([low]) => low));
  return { ...best, speedup, speedup_low, depth: best.confirmed ? "confirm" : "full" };
}
