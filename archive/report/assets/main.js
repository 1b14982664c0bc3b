// What is chosen, and the page around it. The address ends in the chosen kernel's id, so it can be passed on.

const view = { subject: null, language: null, kernel: null, x: null, y: null, levels: {} };
const choosers = h("div.controls");
const verdict = h("div", { id: "verdict" });

const holds = (subject, id) => subject.holder?.id === id || subject.elites.some((each) => each.id === id);

function mark(selector, isChosen) {
  for (const each of document.querySelectorAll(selector)) each.setAttribute("aria-current", isChosen(each.dataset));
}

function choose(id, { reveal = false } = {}) {
  const home = page.subjects.find((each) => each.task === kernels[id]?.task && each.device === kernels[id].device);
  if (home && home !== view.subject) showSubject(home, id);
  view.kernel = id;
  kernelCard.hidden = !id;
  if (!id) return;
  showKernel(id, neighboursOf(id));
  mark("[data-ids]", ({ ids }) => ids.split(" ").includes(id));
  const { top } = kernelCard.getBoundingClientRect();
  if (reveal && (top < 0 || top > innerHeight - 200)) kernelCard.scrollIntoView({ block: "start" });
  clearTimeout(choose.timer); // browsers object to an address that changes at every keystroke
  choose.timer = setTimeout(() => history.replaceState(null, "", `#${id}`), 150);
}

function showVerdict() {
  const { best, baseline_ms, inputs, warnings } = view.subject;
  const baselines = Object.entries(baseline_ms).map(([name, time]) => `${BASELINES[name] ?? name} ${ms(time)}`);
  let lead = h("p.lead", "No result yet.");
  let over = [];
  if (best?.mutator === "baseline") lead = h("p.lead", "Nothing has beaten the baseline.");
  else if (best) {
    const kernel = bestOf(view.subject);
    const pending = kernel.depth !== "confirm" && h("span.quiet", "not confirmed yet");
    const busy = wasBusy(kernels[best.id]) && h("span.badge.screened", "busy machine");
    const library = !best.own_kernel && h("span.quiet", "library calls only");
    lead = h("p.lead", h("b", times(kernel.speedup)), h("span", "over the faster baseline, by ", kernelLink(best.id)), badge(kernel), doubt(kernel), busy, pending, library);
    over = Object.entries(best.speedup).map(([name, value]) => `${times(value)} ${BASELINES[name] ?? name} (99% interval ${interval(...best.interval[name])})`);
  }
  const details = [best?.latency_ms && `best ${ms(best.latency_ms)}`, ...baselines, inputs && `inputs ${inputs}`];
  fill(verdict, lead, over.length > 0 && h("p.each", over.map((text) => h("span", text))), h("p.each.quiet", details.filter(Boolean).map((text) => h("span", text))), warnings.map((text) => h("p.notice", text)));
}

function showChoosers() {
  const { subject } = view;
  const tasks = [...new Map(page.subjects.map((each) => [each.task, each.title]))];
  const ofTask = (task) => page.subjects.filter((each) => each.task === task);
  const toTask = (task) => showSubject(ofTask(task).find((each) => each.device === subject.device) ?? ofTask(task)[0]);
  const devices = ofTask(subject.task).map((each) => [each, each.device]);
  const languages = [...new Set(subject.elites.map((each) => each.language))].map((name) => [name, language(name)]);
  const toLanguage = (name) => {
    view.language = name;
    showGrid();
  };
  const fixed = (name, text) => h("div.fixed", h("span", name), h("b", text));
  redraw(
    choosers,
    tasks.length > 1 ? chooser("Task", tasks, subject.task, toTask) : fixed("Task", subject.title),
    devices.length > 1 ? chooser("Device", devices, subject, showSubject) : fixed("Device", subject.device),
    languages.length > 1 && chooser("Language", [[null, "all"], ...languages], view.language, toLanguage),
  );
}

function showSubject(subject, kernel = null) {
  Object.assign(view, { subject, kernel, language: null, levels: {} });
  [view.x, view.y] = widestAxes();
  mark("[data-subject]", (row) => page.subjects[row.subject] === subject);
  showChoosers();
  showVerdict();
  showGrid();
  showCharts();
}

function showAddress() {
  const id = location.hash.slice(1);
  const home = page.subjects.find((each) => holds(each, id));
  showSubject(home ?? page.subjects[0], home || Object.hasOwn(kernels, id) ? id : null);
}

async function start(main) {
  await unpack();
  if (!page.subjects.length) return fill(main, masthead(), card("empty", "Nothing to show yet", quiet("Write the report again once a run has begun.")));
  const calibration = h("div");
  fill(
    main,
    masthead(),
    omissions(),
    page.subjects.length > 1 && resultsCard(),
    h("section.card.subject", choosers, verdict),
    h("div.pair", gridCard, kernelCard),
    elitesCard,
    chartCards,
    h("h2.part", "The whole campaign"),
    outcomesCard(),
    yieldsCard(),
    callsCard(),
    surrogateCard(calibration),
    glossary(),
  );
  showAddress();
  draw(calibration, charts.calibration);
  addEventListener("hashchange", showAddress);
}

const main = document.getElementById("page");
try {
  await start(main);
} catch (error) {
  fill(main, h("p.notice", `This report cannot be shown. The file may be damaged, or the browser too old: ${error}`));
  throw error;
}
