// Kernels, diffs and replies. A kernel is Python, and its long strings are C++ or a language like it.

const MOST_LINES = 3000; // on the page at once

const words = (text) => String.raw`\b(?:${text.trim().split(/\s+/).join("|")})\b`;
const STRING = String.raw`"(?:\\.|[^"\\\n]){0,500}"|'(?:\\.|[^'\\\n]){0,500}'`;
const NUMBER = String.raw`\b\d[\w.]*`;
const grammar = (rules) => new RegExp(Object.entries(rules).map(([name, rule]) => `(?<${name}>${rule})`).join("|"), "gm");
const PYTHON = grammar({
  comment: "#.*",
  long: String.raw`"""[^]*?(?:"""|(?![^]))|'''[^]*?(?:'''|(?![^]))`,
  string: STRING,
  directive: String.raw`^[ \t]*@[\w.]+`,
  keyword: words(`and as assert break class continue def del elif else except False finally for from global if import in
    is lambda None not or pass raise return self True try while with yield`),
  number: NUMBER,
});
const C = grammar({
  comment: String.raw`//.*|/\*[^]*?(?:\*/|(?![^]))`,
  directive: String.raw`^[ \t]*#[ \t]*\w+`,
  string: STRING,
  keyword: words(String.raw`alignas break case class const constexpr continue default do else enum extern false for if
    inline namespace nullptr restrict return sizeof static static_cast reinterpret_cast struct switch template true typedef
    typename union using volatile while __(?:global|device|shared|kernel|local|restrict|attribute|forceinline)(?:__)?`),
  type: words(String.raw`auto bool char double float\d* half int\d* long short size_t u?int\d+_t uint unsigned void __m\d+\w?`),
  number: NUMBER,
});

// Yields [kind, text], whose texts add up to `text`.
function* tokens(text, rules) {
  let end = 0;
  for (const match of text.matchAll(rules)) {
    yield ["", text.slice(end, match.index)];
    const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
    if (kind === "long" && /[;{]\s*$/m.test(match[0])) {
      yield ["string", match[0].slice(0, 3)];
      yield* tokens(match[0].slice(3, -3), C);
      yield ["string", match[0].slice(3).slice(-3)];
    } else yield [kind === "long" ? "string" : kind, match[0]];
    end = match.index + match[0].length;
  }
  yield ["", text.slice(end)];
}

function highlighted(text, rules = PYTHON) {
  const lines = [[]];
  for (const [kind, token] of tokens(text.replace(/\n$/, ""), rules)) {
    token.split("\n").forEach((piece, at) => {
      if (at) lines.push([]);
      if (lines.length <= MOST_LINES) lines.at(-1).push(kind && piece ? h(`span.${kind}`, piece) : piece);
    });
  }
  return listing("code", lines, (line) => hanging(h("span.line", line, "\n")));
}

// A line that wraps goes on further in than it began.
function hanging(line) {
  line.style.setProperty("--hang", `${3 + /^[-+]? {0,24}/.exec(line.textContent)[0].length}ch`);
  return line;
}

function listing(kind, lines, show) {
  const more = lines.length - MOST_LINES;
  return [h(`pre.${kind}`, { tabindex: 0 }, lines.slice(0, MOST_LINES).map(show)), more > 0 && quiet(`${counted(more, "more line")} not shown.`)];
}

function diff({ text, cut, coarse }) {
  if (!text) return quiet("The same code as its parent.");
  const kind = (line) => ({ "+": "added", "-": "removed", "@": "hunk" })[line[0]] ?? "";
  const why = coarse && h("p.notice", "Not compared line by line, to save time. This spans all that changed.");
  return [why, listing("diff", text.replace(/\n$/, "").split("\n"), (line) => hanging(h(`span.line.${kind(line)}`, line, "\n"))), cutShort(cut)];
}

function cutShort(cut) {
  return cut > 0 && h("p.notice", `Cut short: the archive has ${counted(cut, "more character")}.`);
}

// What stands between fences is code. Nothing else of Markdown is read.
function prose({ text, cut }) {
  const parts = text.split(/^(```\w*)[ \t]*\r?$/m);
  const blocks = parts.slice(0, 200).map((part, at) => {
    if (at % 2 || !part.trim()) return null;
    if (at % 4 === 0) return h("p.prose", part.trim());
    return highlighted(part.replace(/^\n/, ""), /^```(c|cpp|cuda|hip|opencl)$/.test(parts[at - 1]) ? C : PYTHON);
  });
  return [blocks, parts.length > 200 && h("p.prose", parts.slice(200).join("")), cutShort(cut)];
}

function backticked(text) {
  return text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? h("code", part) : part));
}

// Where the browser refuses, `listed()` gives the element to select for the reader.
function copyButton(text, listed) {
  const onclick = async () => {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(listed());
      button.textContent = "Press Ctrl-C";
    }
  };
  const button = h("button.link", { title: "Copy the kernel", onclick, onblur: () => (button.textContent = "Copy") }, "Copy");
  return button;
}
