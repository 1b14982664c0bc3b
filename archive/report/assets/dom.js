// The page's data, and the parts that it is built from. Text only ever becomes a text node, and is never parsed.

const page = {};
const kernels = {};
const charts = {};

function inflate(id) {
  const binary = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).text();
}

async function unpack() {
  const [text, plotly] = await Promise.all(["data", "plotly"].map(inflate));
  page.plotly = plotly;
  for (const line of text.trimEnd().split("\n")) {
    const [kind, key, value] = JSON.parse(line);
    ({ page, kernels, charts })[kind][key] = value;
  }
}

// Nested lists are flattened, and whatever is false or missing is left out.
function fill(element, ...children) {
  const all = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) if (child || child === 0) all.append(child);
  element.replaceChildren(all);
  return element;
}

// h("p.quiet", {title: "..."}, "text", child), where the attributes are optional.
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(children[0]?.constructor === Object ? children.shift() : {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null) element.setAttribute(name, value);
  }
  return fill(element, children);
}

function card(id, title, ...children) {
  return h("section.card", { id }, h("h2", title), children);
}

function quiet(...children) {
  return h("p.quiet", children);
}

// Each column is [heading, what it shows for a row, its class]. One that is empty in every row is left out.
function table(columns, rows, attributes = () => ({})) {
  const cells = rows.map((row) => columns.map(([, show]) => show(row)));
  const used = columns.flatMap((_, at) => (cells.some((row) => row[at] || row[at] === 0) ? [at] : []));
  const kind = (at) => columns[at][2] ?? "";
  const head = h("tr", used.map((at) => h(`th.${kind(at)}`, { scope: "col" }, columns[at][0])));
  const body = rows.map((row, i) => h("tr", attributes(row), used.map((at) => h(`td.${kind(at)}`, cells[i][at]))));
  return h("div.scroll", h("table", h("thead", head), h("tbody", body)));
}

function facts(pairs) {
  return h("dl", pairs.filter(([, value]) => value || value === 0).map(([name, value]) => [h("dt", name), h("dd", value)]));
}

// `options` are [value, label].
function chooser(label, options, value, changed) {
  const onchange = () => changed(options[select.selectedIndex][0]);
  const select = h("select", { "aria-label": label, onchange }, options.map(([, text]) => h("option", text)));
  select.selectedIndex = options.findIndex(([each]) => each === value);
  return h("label", h("span", label), select);
}

// Draws `element` again, and gives the focus back to the control that had it.
function redraw(element, ...children) {
  const label = element.contains(document.activeElement) && document.activeElement.getAttribute("aria-label");
  fill(element, children);
  if (label) [...element.querySelectorAll("[aria-label]")].find((each) => each.getAttribute("aria-label") === label)?.focus();
}

// `show(name, panel)` fills the panel. It is first called by `open`, once the tabs are on the page.
function tabs(names, show) {
  const panel = h("div.panel", { role: "tabpanel" });
  const open = (name) => {
    buttons.forEach((button, at) => {
      button.setAttribute("aria-selected", names[at] === name);
      button.tabIndex = names[at] === name ? 0 : -1;
    });
    show(name, panel);
  };
  const buttons = names.map((name, at) => {
    const onkeydown = (event) => {
      const next = buttons[at + { ArrowLeft: -1, ArrowRight: 1 }[event.key]];
      next?.focus();
      next?.click();
    };
    return h("button", { role: "tab", onclick: () => open(name), onkeydown }, name);
  });
  return { parts: [h("div.tabs", { role: "tablist" }, buttons), panel], open };
}
