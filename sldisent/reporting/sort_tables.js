// Sorts a table by the column whose header button is clicked. A second click reverses the order.
// A cell's key is its data-value as a number, or else its text. Empty cells are always last.
const collator = new Intl.Collator(undefined, { numeric: true });

function getSortKey(cell) {
  return cell.dataset.value ? Number(cell.dataset.value) : cell.textContent.trim();
}

function sortTable(header) {
  const table = header.closest("table");
  const direction = header.ariaSort === "ascending" ? -1 : 1;
  for (const cell of header.parentElement.cells) cell.ariaSort = null;
  header.ariaSort = direction === 1 ? "ascending" : "descending";
  const body = table.tBodies[0];
  const rows = Array.from(body.rows, (row) => ({ row, key: getSortKey(row.cells[header.cellIndex]) }));
  rows.sort(({ key: first }, { key: second }) => {
    if (first === "" || second === "") return Number(first === "") - Number(second === "");
    return direction * (typeof first === "number" ? first - second : collator.compare(first, second));
  });
  body.replaceChildren();
  for (const { row } of rows) body.append(row);
}

document.addEventListener("click", (event) => {
  const header = event.target.closest(".sortable button")?.parentElement;
  if (header) sortTable(header);
});
