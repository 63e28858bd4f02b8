// Search, tabs and highlighting. Labels reach the page only through textContent, never as markup.
"use strict";

const MAX_RESULTS = 8;
const index = JSON.parse(document.getElementById("index").textContent);
const search = document.getElementById("search");
const tip = document.getElementById("tip");
const selectAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const normalize = (text) => text.normalize("NFC").toLowerCase().replaceAll("_", " ").trim();

const views = selectAll(".view").map((root) => ({
  root,
  key: root.dataset.view,
  concepts: index.concepts[root.dataset.view],
  rows: new Map(selectAll(".concepts li", root).map((row) => [Number(row.dataset.concept), row])),
  nodes: selectAll("svg g", root),
  dots: selectAll("[data-e]", root),
}));
let searchKeys;

function createElement(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function nameConcept(view, id) {
  const name = view.rows.get(id)?.querySelector(".name").textContent;
  return name ?? (id < 0 ? "in no concept" : `${view.key}:${id}`);
}

// Exact matches come first, then those that start with the query.
function findEntities(query) {
  searchKeys ??= index.names.map((name, i) => [name, index.labels[i] ?? name].map(normalize));
  const [exact, starting, rest] = [[], [], []];
  searchKeys.forEach(([name, label], i) => {
    if (name === query || label === query) exact.push(i);
    else if (name.startsWith(query)) starting.push(i);
    else if (name.includes(query) || label.includes(query)) rest.push(i);
  });
  return exact.concat(starting, rest);
}

function createEntityRow(view, entity) {
  const row = createElement("li", "");
  row.append(createElement("b", index.names[entity]));
  if (index.labels[entity] && index.labels[entity] !== index.names[entity]) {
    row.append(createElement("small", index.labels[entity]));
  }
  if (view.concepts) {
    const id = view.concepts[entity];
    row.append(createElement("span", nameConcept(view, id), view.rows.get(id)?.classList[0]));
  }
  return row;
}

function showResults(view, query, found) {
  const entities = new Set(found);
  const matched = new Set(view.concepts ? found.map((entity) => view.concepts[entity]) : []);
  const named = new Set();
  for (const [id, row] of view.rows) {
    const parts = selectAll(".name, small, .features span", row);
    if (parts.some((part) => normalize(part.textContent).includes(query))) named.add(id);
    row.hidden = !named.has(id) && !matched.has(id);
  }
  for (const dot of view.dots) {
    const isFound = entities.has(Number(dot.dataset.e));
    const isNamed = named.has(Number(dot.parentNode.dataset.concept));
    dot.setAttribute("class", isFound ? "found" : query && !isNamed ? "faded" : "");
  }
  const formatCount = (n, one, many) => `${n.toLocaleString("en")} ${n === 1 ? one : many}`;
  const numRows = [...view.rows.values()].filter((row) => !row.hidden).length;
  const status =
    formatCount(found.length, "entity", "entities") +
    (found.length > MAX_RESULTS ? ` (the first ${MAX_RESULTS} shown)` : "") +
    (view.concepts ? `, ${formatCount(numRows, "concept", "concepts")}` : "");
  view.root.querySelector(".status").textContent = query ? status : "";
  const rows = found.slice(0, MAX_RESULTS).map((entity) => createEntityRow(view, entity));
  view.root.querySelector(".entities").replaceChildren(...rows);
  view.root.querySelector(".scroll").scrollTop = 0;
}

function updateResults() {
  const query = normalize(search.value);
  const found = query ? findEntities(query) : [];
  for (const view of views) showResults(view, query, found);
}

function highlightConcept(view, target) {
  const id = target?.closest("[data-concept]")?.dataset.concept;
  for (const each of [...view.nodes, ...view.rows.values()]) {
    each.classList.toggle("highlighted", id !== undefined && each.dataset.concept === id);
  }
}

function showTooltip(view, event) {
  const { e: entity } = event.target.dataset;
  const id = event.target.closest("g")?.dataset.concept;
  const lines = [];
  if (entity) lines.push(createElement("b", index.names[entity]));
  if (view.concepts && (entity || id)) {
    const concept = entity ? view.concepts[entity] : Number(id);
    lines.push(createElement("span", nameConcept(view, concept)));
  }
  tip.replaceChildren(...lines);
  tip.hidden = !lines.length;
  tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${event.clientY + 14}px`;
}

for (const view of views) {
  const map = view.root.querySelector("svg");
  view.root.addEventListener("pointerover", (event) => highlightConcept(view, event.target));
  view.root.addEventListener("focusin", (event) => highlightConcept(view, event.target));
  view.root.addEventListener("pointerleave", () => highlightConcept(view, null));
  map.addEventListener("pointermove", (event) => showTooltip(view, event));
  map.addEventListener("pointerleave", () => (tip.hidden = true));
  map.addEventListener("click", (event) => {
    view.rows.get(Number(event.target.closest("g")?.dataset.concept))?.focus();
  });
}

for (const tab of selectAll(".tabs button")) {
  tab.addEventListener("click", () => {
    for (const x of selectAll(".tabs button")) x.setAttribute("aria-pressed", x === tab);
    for (const view of views) view.root.hidden = view.key !== tab.value;
  });
}

// A link can name a search and a view: report.html#search=aspirin&view=community_1
const link = new URLSearchParams(location.hash.slice(1));
selectAll(".tabs button").find((tab) => tab.value === link.get("view"))?.click();
search.addEventListener("input", updateResults);
search.value = link.get("search") ?? "";
if (search.value) updateResults();
