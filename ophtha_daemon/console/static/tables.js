// A table that is wider than its container gets the class "stacked" (tables.css), so no column is hidden.

function labelCells(table) {
  const headers = [...(table.tHead?.rows[0]?.cells ?? [])];
  const labels = headers.flatMap((header) => Array(header.colSpan).fill(header.textContent.trim()));
  for (const row of table.querySelectorAll(":scope > tbody > tr")) {
    let columnIndex = 0;
    for (const cell of row.cells) {
      if (labels[columnIndex] && cell.colSpan === 1) cell.dataset.label = labels[columnIndex];
      columnIndex += cell.colSpan;
    }
  }
}

/** Keeps the tables of `root`, a document or a shadow root, within their containers. */
export function fitTables(root) {
  const updateLayout = () => {
    const tables = [...root.querySelectorAll("table")];
    const { scrollX, scrollY } = window; // Unstacking shortens the page, which can change the scroll position.
    for (const table of tables) table.classList.remove("stacked");
    for (const table of tables.filter((table) => table.offsetWidth > table.parentElement.clientWidth + 1)) {
      labelCells(table);
      table.classList.add("stacked");
    }
    if (window.scrollY !== scrollY) scrollTo(scrollX, scrollY);
  };
  let windowWidth = innerWidth;
  addEventListener("resize", () => {
    // A phone changes the height during scrolling, when it hides its address bar.
    if (innerWidth !== windowWidth) updateLayout();
    windowWidth = innerWidth;
  });
  root.addEventListener("toggle", updateLayout, { capture: true });
  updateLayout();
}
