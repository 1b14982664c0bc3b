// One kernel: its code, its lineage, its evidence and the reply that made it.

const kernelCard = h("section.card", { id: "kernel", "aria-label": "The chosen kernel", tabindex: -1 });
const SIDES = { Kernel: sourceOf, Lineage: lineageOf, Evidence: evidenceOf, Reply: replyOf };
let side = "Kernel";

function kernelLink(id) {
  if (!kernels[id]) return h("code", id);
  const onclick = (event) => {
    event.preventDefault(); // or it would also fold the step that it stands in
    choose(id, { reveal: true });
    kernelCard.focus({ preventScroll: true });
  };
  return h("button.link", { onclick }, h("code", id));
}

function inFull(id) {
  return h("code", `archive.open(DIR).lineage("${id}")`);
}

// `neighbours` are the elites that share its square of the grid.
function showKernel(id, neighbours) {
  const record = kernels[id];
  const kernel = record ?? view.subject.elites.find((each) => each.id === id);
  const best = id === view.subject.holder?.id && kernel?.mutator !== "baseline" && h("span.badge.best", "★ best");
  const header = h("header", h("h2", h("code", id)), kernel && [h("b.speedup", times(kernel.speedup)), badge(kernel), doubt(kernel), best]);
  const options = neighbours.map((each) => [each.id, `${times(each.speedup)} ${DEPTHS[depthOf(each)][0]}, ${each.id}`]);
  if (neighbours.length > 1) header.append(chooser(`${neighbours.length} in this square`, options, id, choose));
  if (!record) {
    return redraw(kernelCard, header, h("p.notice", "The report had no room for this kernel. In Python, ", inFull(id), " has it."));
  }
  const origin = [ms(record.latency_ms), language(record.language), record.operator + (record.model && ` by ${record.model}`)];
  if (record.device !== view.subject.device) origin.push(`on ${record.device}`);
  const { parts, open } = tabs(Object.keys(SIDES), (name, panel) => {
    side = name;
    fill(panel, SIDES[name](record)).scrollTop = 0;
  });
  const listed = () => {
    open("Kernel");
    return kernelCard.querySelector("pre");
  };
  const copy = record.source.cut === 0 && copyButton(record.source.text, listed);
  const strip = h("div.strip", parts[0], h("div.tools", copy, h("button.link.widen", { onclick: widen }, isWide() ? "Shrink" : "Enlarge")));
  redraw(kernelCard, header, quiet(origin.filter(Boolean).join(" · ")), record.note && h("p.note", record.note), strip, parts[1]);
  open(side);
}

function isWide() {
  return kernelCard.classList.contains("large");
}

function widen(event) {
  kernelCard.classList.toggle("large");
  event.target.textContent = isWide() ? "Shrink" : "Enlarge";
  kernelCard.scrollIntoView({ block: "nearest" });
}

function sourceOf({ id, source }) {
  const cut = source.cut > 0 && h("p.notice", `Cut short by ${counted(source.cut, "character")}. In Python, `, inFull(id), " has all of it.");
  return [cut, highlighted(source.text)];
}

// Itself first.
function ancestry(record) {
  const line = [record];
  while (line.length < page.about.most_steps && kernels[line.at(-1).parent]) line.push(kernels[line.at(-1).parent]);
  return line;
}

function lineageOf(record) {
  const line = ancestry(record);
  const steps = line.map((step, at) => {
    const tint = step.rough || Math.abs(step.gain - 1) < 0.02 ? "" : step.gain > 1 ? "added" : "removed";
    const gain = step.gain && h(`span.gain.${tint}`, `gain ${step.rough ? "about " : ""}${times(step.gain)}`);
    const how = [step.operator, step.mate && [" with ", kernelLink(step.mate)], step.device !== record.device && ` on ${step.device}`];
    const figures = h("span.figures", at ? kernelLink(step.id) : h("code", step.id), h("b", times(step.speedup)), badge(step), gain);
    const body = h("div");
    const ontoggle = () => fill(body, step.diff ? diff(step.diff) : [highlighted(step.source.text), cutShort(step.source.cut)]);
    return h("details.step", { ontoggle, open: at ? null : "" }, h("summary", figures, h("span.how", how, step.note && `: ${step.note}`)), body);
  });
  return [
    quiet(`${counted(line.length, "step")}, the newest first. A gain compares two separate timings, so a small one is noise.`),
    steps,
    line.at(-1).parent && h("p.notice", "Earlier steps are left out. In Python, ", inFull(line.at(-1).id), " goes on from here."),
  ];
}

function evidenceOf(record) {
  const ratios = [
    ...record.over.map(([name, ...ratio]) => [BASELINES[name] ?? name, ...ratio]),
    ...record.versus.map(([name, ...ratio]) => [name === "best" ? "the best of its time" : `its rival for ${name}`, ...ratio]),
  ];
  const columns = [
    ["Speed-up over", ([name]) => name],
    ["", ([, value]) => h("b", times(value)), "number"],
    ["99% interval", ([, , low, high]) => interval(low, high), "number"],
  ];
  const [name, finding, advice] = record.bottleneck ?? [];
  const plain = (value) => (typeof value === "number" && !Number.isInteger(value) ? Number(value.toPrecision(4)) : String(value));
  return [
    h("p", badge(record), " ", record.reason === "ok" ? DEPTHS[depthOf(record)][1] : "It was rejected."),
    record.message && h("pre.message", record.message),
    wasBusy(record) && h("p.notice", "The machine was busy while it was timed."),
    ratios.length > 0 && table(columns, ratios),
    name && [h("h3", `Bottleneck: ${name}`), h("p", backticked(finding)), quiet(backticked(advice))],
    timeShares(record.facts),
    record.notes.length > 0 && [h("h3", "The judge's notes"), h("ul", record.notes.map((note) => h("li", note)))],
    record.cell?.length > 0 && [h("h3", "Its cell"), facts(cellOf(record))],
    (record.share || record.facts.length > 0) && h("h3", "As recorded"),
    facts([["share of the roofline", percent(record.share)], ...record.facts.map(([path, value]) => [path, plain(value)])]),
  ];
}

function timeShares(recorded) {
  const shares = recorded.flatMap(([path, share]) => {
    const [, kind, name] = /^profile\.(own|library|other)(?:\.([^]*))?$/.exec(path) ?? [];
    const label = { own: name, library: `${name} (library)`, other: "Python and allocation" }[kind];
    return kind && share >= 0.005 ? [[label, share]] : [];
  });
  return shares.length > 0 && [h("h3", "Where its time goes"), bars(shares.sort((a, b) => b[1] - a[1]), 1, percent)];
}

function bars(pairs, whole, word) {
  const bar = (value) => h("span.bar", h("span", { style: `width: ${Math.min(100, (100 * value) / whole)}%` }));
  return h("div.bars", pairs.map(([name, value]) => [h("span", name), bar(value), h("span.number", word(value))]));
}

function replyOf(record) {
  const author = ancestry(record).find((each) => each.call);
  const made = `No model wrote this step. It came from: ${record.operator}.`;
  if (!author) return quiet(made);
  const { kind, tokens_in, tokens_out, cost_usd, seconds, truncated, reply } = author.call;
  const tokens = tokens_out != null && `${count(tokens_in ?? 0)} tokens in, ${count(tokens_out)} out`;
  const about = [author.model, `${kind} prompt`, tokens, dollars(cost_usd), seconds && duration(seconds), truncated && "it ran out of tokens"];
  return [
    author !== record && h("p.notice", made, " This is the reply that made its ancestor ", kernelLink(author.id), "."),
    quiet(about.filter(Boolean).join(" · ")),
    prose(reply),
  ];
}
