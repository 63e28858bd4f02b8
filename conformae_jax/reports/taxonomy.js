
// The taxonomy's tree. A search opens the paths to the matches, and hides the other branches.
const treeSearch = document.getElementById("tree-search");
const treeNodes = selectAll("#tree li").map((item) => ({
  item,
  id: Number(item.dataset.node),
  row: item.querySelector(".row"),
  details: item.querySelector(":scope > details"),
}));

function searchTree() {
  const query = normalize(treeSearch.value);
  const [entity] = query ? findEntities(query) : [];
  const containing = new Set(entity === undefined ? [] : index.taxonomy[entity]);
  const onPath = new Set();
  let namedCount = 0;
  for (const { item, id, row } of treeNodes) {
    const parts = selectAll(".name, .type, small, .features span", row);
    const isNamed = query !== "" && parts.some((x) => normalize(x.textContent).includes(query));
    namedCount += isNamed;
    row.classList.toggle("match", isNamed || containing.has(id));
    if (!row.classList.contains("match")) continue;
    for (let x = item.parentNode.closest("li"); x; x = x.parentNode.closest("li")) onPath.add(x);
  }
  for (const { item, row, details } of treeNodes) {
    // The children of a closed match stay available, so that it can be expanded.
    const parent = item.parentNode.closest("li");
    const isFiltered = query !== "" && (!parent || onPath.has(parent));
    item.hidden = isFiltered && !onPath.has(item) && !row.classList.contains("match");
    if (details) details.open = onPath.has(item);
  }
  const status = [`${namedCount} by name or relation`];
  if (entity !== undefined) status.push(`${containing.size} that contain ${index.names[entity]}`);
  document.getElementById("tree-status").textContent = query ? `Concepts: ${status.join("; ")}` : "";
}

if (treeSearch) {
  for (const [id, isOpen] of [["expand", true], ["collapse", false]]) {
    document.getElementById(id).addEventListener("click", () => {
      for (const { details } of treeNodes) if (details) details.open = isOpen;
    });
  }
  treeSearch.addEventListener("input", searchTree);
  treeSearch.value = link.get("search") ?? "";
  if (treeSearch.value) searchTree();
}
