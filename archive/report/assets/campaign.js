// What is true of the whole campaign: its totals, its results, and what was spent on them.

const bestOf = (subject) => subject.holder ?? (subject.best && asKernel(subject.best));
const RESULT = [
  ["Speed-up", (each) => each.best && h("b", times(bestOf(each).speedup)), "number"],
  ["Check", (each) => (each.best ? [badge(bestOf(each)), " ", doubt(bestOf(each))] : "no result yet")],
  ["Device", (each) => each.device, "name"],
  ["Time", (each) => ms(each.best?.latency_ms), "number"],
  ["Of roofline", (each) => percent(each.best?.roofline_share), "number"],
  ["Judged", (each) => count(each.judged), "number"],
  ["Elites", (each) => count(each.cells), "number"],
];

function masthead() {
  const { about, totals } = page;
  const ended = totals.stopped ? `Stopped: ${totals.stopped}.` : "Stopped without a word, as after a kill or in a snapshot.";
  const state = totals.live ? `It was live: ${totals.live}.` : about.searches ? ended : "No run has begun.";
  const figures = [
    [count(totals.evaluations), "judged"],
    [count(totals.accepted), "accepted"],
    [count(totals.cells), "elites"],
    [duration(totals.device_seconds), "device time"],
    totals.llm_calls > 0 && [count(totals.llm_calls), "LLM calls"],
    totals.cost_usd != null && [dollars(totals.cost_usd), "at known prices"],
  ];
  return h(
    "header.masthead",
    h("div", h("h1", about.name), quiet(`A kernelfarm report of ${moment(about.written_at)}. ${state}`)),
    h("div.totals", figures.filter(Boolean).map(([figure, name]) => h("div", h("b", figure), h("span", name)))),
  );
}

function resultsCard() {
  const columns = [["Task", (each) => h("button.link", each.title), "name"], ...RESULT];
  const row = (subject) => ({ "data-subject": page.subjects.indexOf(subject), onclick: () => showSubject(subject) });
  return card("results", ["Results ", h("small", "the best of each task and device, over its faster baseline")], table(columns, page.subjects, row));
}

function outcomesCard() {
  const { outcomes, unjudged, evaluations } = page.totals;
  const judged = Object.entries(outcomes).map(([reason, n]) => [reason === "ok" ? "accepted" : spoken(reason), n]);
  const others = Object.entries(unjudged).map(([state, n]) => `${count(n)} ${state}`);
  const body = judged.length ? bars(judged, evaluations, count) : quiet("Nothing has been judged yet.");
  return card("outcomes", "Outcomes", body, others.length > 0 && quiet(`Not judged: ${others.join(", ")}.`));
}

function yieldsCard() {
  const { yields, yields_in_all } = page.totals;
  const columns = [
    ["Operator", (each) => each.operator],
    ["Model", (each) => each.model, "name"],
    ["Calls", (each) => count(each.calls || null), "number"],
    ["Tokens", (each) => count(each.tokens || null), "number"],
    ["Cost", (each) => dollars(each.cost_usd), "number"],
    ...["Judged", "Accepted", "Elites", "Bests"].map((name) => [name, (each) => count(each[name.toLowerCase()]), "number"]),
    ["Reward", (each) => each.reward.toFixed(2), "number"],
  ];
  const cut = yields.length < yields_in_all && quiet(`The most rewarding ${yields.length} of ${count(yields_in_all)}.`);
  return yields.length > 0 && card("yields", ["Yields ", h("small", "what each operator cost, and the titles that it won")], table(columns, yields), cut);
}

function callsCard() {
  const columns = [
    ["When", (call) => moment(call.created_at)],
    ["Task", (call) => page.about.searches > 1 && call.task, "name"],
    ["Model", (call) => call.model, "name"],
    ["Kind", (call) => call.kind + (call.truncated ? " (cut short)" : "")],
    ["Tokens in", (call) => count(call.tokens_in), "number"],
    ["Out", (call) => count(call.tokens_out), "number"],
    ["Cost", (call) => dollars(call.cost_usd), "number"],
    ["Took", (call) => call.seconds && duration(call.seconds), "number"],
    ["Kernel", (call) => call.id && kernelLink(call.id)],
    ["Outcome", (call) => (call.state === "judged" ? [times(call.speedup), " ", badge(call)] : call.state)],
  ];
  const all = page.totals.llm_calls;
  const which = page.calls.length < all ? `the latest ${count(page.calls.length)} of ${count(all)}` : count(all);
  return page.calls.length > 0 && card("calls", ["LLM calls ", h("small", which)], table(columns, page.calls));
}

function surrogateCard(plot) {
  const { forecasts, skipped, device_seconds_saved, audited, audited_winners, objections } = page.totals.surrogate;
  const saved = forecasts > 0 && `It skipped ${count(skipped)} of ${counted(forecasts, "proposal")}, which saved about ${duration(device_seconds_saved)} of device time.`;
  const audit = audited > 0 && ` Of ${count(audited)} skipped that were measured at random, ${count(audited_winners)} won a title.`;
  return card("calibration", "The surrogate's calibration", saved && h("p", saved, audit), plot, objections.map((text) => quiet(`Not heeded: ${text}.`)));
}

// A line on each thing that the page had no room for.
function omissions() {
  const { about, subjects } = page;
  const held = subjects.flatMap((each) => each.elites).filter(({ id }) => kernels[id]).length;
  const cells = subjects.reduce((sum, each) => sum + each.cells, 0);
  const lines = [
    subjects.length < about.chosen && `${count(subjects.length)} of the ${count(about.chosen)} pairs of task and device`,
    about.charted < subjects.length && `charts for the first ${count(about.charted)} of ${count(subjects.length)} results`,
    held < cells && `the code of ${count(held)} of ${count(cells)} elites, each task's fastest first`,
  ].filter(Boolean);
  const several = new Set(subjects.map((each) => each.task)).size > 1;
  return [
    about.chosen < about.searches && h("p.notice", "This report is of one task. Totals, outcomes, yields and calls are the whole campaign's."),
    lines.length > 0 && h("p.notice", { id: "omissions" }, `To stay small, this report has only ${lines.join(", and ")}.`, several && [" ", h("code", "--task NAME"), " gives all of its room to one task."]),
  ];
}

function glossary() {
  const depths = Object.entries(DEPTHS).map(([depth, [, meaning]]) => [badge({ depth, speedup_low: Infinity }), meaning]);
  return h("footer", facts(depths), quiet("A speed-up is over the faster baseline, unless another is named, and holds for the task's shapes and dtypes on that device."));
}
