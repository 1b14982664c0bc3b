// The grid along two of its axes, and its elites as a table.

const gridCard = h("section.card", { id: "grid" });
const elitesCard = h("section.card", { id: "elites" });
const MOST_ROWS = 500;

const squareOf = (elite, x = view.x, y = view.y) => `${elite.cell[x] ?? 0} ${elite.cell[y] ?? 0}`;

function shownElites() {
  const inSlice = (elite) => Object.entries(view.levels).every(([at, level]) => level === null || elite.cell[at] === level);
  return view.subject.elites.filter((elite) => [null, elite.language].includes(view.language) && inSlice(elite));
}

function neighboursOf(id) {
  const elites = shownElites();
  const own = elites.find((each) => each.id === id);
  return own ? elites.filter((each) => squareOf(each) === squareOf(own)) : [];
}

// The two axes that set the most elites apart. One that the grid lacks is null.
function widestAxes() {
  const places = page.axes.map((_, at) => at);
  const pairs = places.flatMap((x) => places.slice(x + 1).map((y) => [x, y]));
  const spread = (pair) => new Set(view.subject.elites.map((elite) => squareOf(elite, ...pair))).size;
  return pairs.map((pair) => [spread(pair), pair]).sort((a, b) => b[0] - a[0])[0]?.[1] ?? [places[0] ?? null, null];
}

// Blue is faster than the baseline, and orange is slower.
function shade(speedup, top) {
  const faster = speedup >= 1;
  const far = Math.min(1, Math.abs(Math.log(speedup)) / Math.log(faster ? Math.max(top, 1.5) : 4));
  return `background-color: ${faster ? `hsl(208 80% ${92 - 33 * far}%)` : `hsl(27 88% ${92 - 22 * far}%)`}`;
}

function square(elites, place, top) {
  if (!elites) return h("td", h("span.square.empty"));
  // The best won its title side by side with its rivals, which counts for more than a higher figure taken apart.
  const best = elites.find((each) => each.id === view.subject.holder?.id);
  const elite = best ?? elites[0];
  const depth = DEPTHS[depthOf(elite)][0];
  const unclear = isUnclear(elite) && "no clear gain";
  const label = `${place}${times(elite.speedup)}, ${depth}, ${unclear ? `${unclear}, ` : ""}${counted(elites.length, "elite")}`;
  const onclick = (event) => choose(elite.id, { reveal: event.detail > 0 });
  const attributes = { "aria-label": label, title: label, style: shade(unclear ? 1 : elite.speedup, top), "data-ids": elites.map((each) => each.id).join(" "), onclick };
  const marks = [best && h("span.star", "★"), elites.length > 1 && h("span.more", `+${elites.length - 1}`)];
  return h("td", h(`button.square.${depth}`, attributes, h("b", times(elite.speedup)), h("small", (depth !== "screened" && unclear) || depth), marks));
}

// An arrow goes to the nearest square that lies that way.
function moveFocus(event) {
  const [right, down] = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key] ?? [];
  if (right === undefined || !event.target.matches("button")) return;
  event.preventDefault();
  const place = (button) => [button.parentNode.cellIndex, button.closest("tr").rowIndex];
  const [x, y] = place(event.target);
  const ahead = [...event.currentTarget.querySelectorAll("button")].flatMap((button) => {
    const [dx, dy] = [place(button)[0] - x, place(button)[1] - y];
    const along = dx * right + dy * down;
    return along > 0 ? [[along + 100 * Math.abs(dx * down + dy * right), button]] : [];
  });
  const next = ahead.sort((a, b) => a[0] - b[0])[0]?.[1];
  next?.focus();
  next?.click();
}

function heatMap(elites) {
  const squares = new Map();
  for (const elite of elites) squares.get(squareOf(elite))?.push(elite) ?? squares.set(squareOf(elite), [elite]);
  const [across, up] = [view.x, view.y].map((at) => page.axes[at] ?? { name: "", levels: [""] });
  const top = view.subject.elites[0].speedup;
  const place = (axis, level) => (axis.name ? `${axis.name} ${level}, ` : "");
  const rows = up.levels.map((row, j) =>
    h("tr", h("th", { scope: "row" }, row), across.levels.map((column, i) => square(squares.get(`${i} ${j}`), place(across, column) + place(up, row), top))),
  );
  const style = `min-width: ${4.5 + 3.7 * across.levels.length}rem`;
  const head = h("caption", up.name && `↑ ${up.name}`);
  const foot = [h("tr", h("th"), across.levels.map((column) => h("th", { scope: "col" }, column))), h("tr", h("th"), h("th.axis", { colspan: across.levels.length }, across.name && `${across.name} →`))];
  return h("div.wide", h("table.heat", { onkeydown: moveFocus, style }, head, h("tbody", rows.reverse()), h("tfoot", foot)));
}

function gridControls() {
  const names = page.axes.map((axis, at) => [at, axis.name]);
  const turn = (own, other) => (at) => {
    if (view[other] === at) view[other] = view[own];
    view[own] = at;
    delete view.levels[at];
    showGrid();
  };
  const slices = page.axes.map((axis, at) => {
    const slice = (level) => {
      view.levels[at] = level;
      showGrid();
    };
    const levels = [[null, "any"], ...axis.levels.map((name, level) => [level, name])];
    return at !== view.x && at !== view.y && chooser(axis.name, levels, view.levels[at] ?? null, slice);
  });
  return names.length > 1 && h("div.controls", chooser("Across", names, view.x, turn("x", "y")), chooser("Up", names, view.y, turn("y", "x")), slices);
}

function elitesTable(elites) {
  const columns = [
    ["Kernel", (each) => h("button.link", h("code", each.id))],
    ["Speed-up", (each) => h("b", times(each.speedup)), "number"],
    ["Check", (each) => [badge(each), " ", doubt(each)]],
    ["Time", (each) => ms(each.latency_ms), "number"],
    ["Language", (each) => language(each.language)],
    ["Cell", (each) => each.cell.length > 0 && h("span", { title: cellOf(each).map((pair) => pair.join(": ")).join("\n") }, each.cell.join(","))],
    ["Made by", (each) => each.operator],
    ["Note", ({ id }) => kernels[id]?.note && h("span", { title: kernels[id].note }, kernels[id].note), "text"],
  ];
  const more = elites.length > MOST_ROWS && quiet(`The fastest ${MOST_ROWS}. Narrow the grid to see the others.`);
  return [table(columns, elites.slice(0, MOST_ROWS), ({ id }) => ({ "data-ids": id, onclick: () => choose(id, { reveal: true }) })), more];
}

function showGrid() {
  const { elites: all, cells, holder } = view.subject;
  const elites = shownElites();
  elitesCard.hidden = !elites.length;
  fill(elitesCard, h("h2", "Elites ", h("small", count(elites.length))), elitesTable(elites));
  if (all.length) {
    const key = quiet("Speed-up over the faster baseline: blue is faster, and orange slower. A square shows its fastest elite, or the best (★). Click one, or use the arrow keys.");
    const cut = all.length < cells && h("p.notice", `Only the fastest ${count(all.length)} of ${count(cells)} elites are in this report.`);
    redraw(gridCard, h("h2", "The grid"), gridControls(), heatMap(elites), key, cut);
  } else fill(gridCard, h("h2", "The grid"), quiet("No kernel holds a cell yet."));
  const narrowed = elites.length > 0 && elites.length < all.length;
  const wanted = [view.kernel, holder?.id].find((id) => id && (!narrowed || elites.some((each) => each.id === id)));
  choose(wanted ?? elites[0]?.id);
}
