// A table that sorts and filters, under the figures for the rows that match.

const PAGE_ROWS = 200; // thousands of rows at once would make sorting and typing slow
const NO_MATCH =
  "No graph matches. If it was tuned under another name, " +
  "write the report with --workload FILE.";

const collator = new Intl.Collator("en", { numeric: true });
const textColumn = (title, value, cell = (item) => clipped(value(item) || "–")) => ({ title, value, cell });
const alignment = (column) => ({ class: column.number ? "number" : "" });
const dataCell = (column, item) => html("td", { ...alignment(column), "data-title": column.title }, column.cell(item));

/** A value of null is unknown. */
function numberColumn(title, value, format, unknown = "–") {
  const cell = (item) => (value(item) === null ? html("span", { class: "muted" }, unknown) : format(value(item)));
  return { title, value, cell, number: true };
}

function sortOrder(column, descending) {
  return (first, second) => {
    const [a, b] = [column.value(first), column.value(second)];
    if (a === null || b === null) return (a === null) - (b === null); // unknown values come last either way
    const order = column.number ? a - b : collator.compare(a, b);
    return descending ? -order : order;
  };
}

/**
 * Returns the function that gives the table its items. It starts sorted by the column `lead`, which a narrow screen
 * shows beside the name. If `fillDetails` is given, a click opens a cell under the row, which that function fills.
 */
function resultsTable(section, { columns, lead, glance, spellings, fillDetails }) {
  const [toolbar, filter] = [find(".toolbar", section), find("input", section)];
  const count = html("span", { class: "count muted", role: "status" });
  const [body, more] = [html("tbody"), html("button", { class: "more" }, "Show more")];
  const opened = new Map(); // each open item's row of details, which outlives sorting and filtering
  let [items, matching, shown] = [[], [], 0];
  let [sortedBy, descending] = [lead, true];

  const headings = columns.map((column) => {
    const heading = html("th", { scope: "col", ...alignment(column) }, html("button", {}, column.title));
    heading.addEventListener("click", () => {
      descending = column === sortedBy ? !descending : Boolean(column.number);
      sortedBy = column;
      update(shown);
    });
    return heading;
  });

  function toggle(item, line) {
    if (opened.has(item)) {
      opened.get(item).remove();
      opened.delete(item);
    } else {
      const cell = html("td", { colspan: columns.length });
      opened.set(item, html("tr", { class: "detail" }, cell));
      line.after(opened.get(item));
      fillDetails(item, cell);
    }
    find("button", line).setAttribute("aria-expanded", opened.has(item));
  }

  function append(item) {
    const cells = columns.map((column) => dataCell(column, item));
    cells[columns.indexOf(lead)].classList.add("lead");
    const line = html("tr", { class: "row" }, cells);
    body.append(line);
    if (fillDetails) {
      find("button", line).setAttribute("aria-expanded", opened.has(item));
      line.addEventListener("click", () => toggle(item, line));
      if (opened.has(item)) body.append(opened.get(item));
    }
    return line;
  }

  /** Returns the new rows. */
  function showMore(wanted) {
    const lines = matching.slice(shown, shown + wanted).map(append);
    shown += lines.length;
    more.hidden = shown === matching.length;
    return lines;
  }

  function update(wanted) {
    const matches = queryTest(filter.value, spellings);
    matching = items.filter((item) => item.texts.some(matches)).sort(sortOrder(sortedBy, descending));
    for (const heading of headings) heading.removeAttribute("aria-sort");
    headings[columns.indexOf(sortedBy)].setAttribute("aria-sort", descending ? "descending" : "ascending");
    find(".glance", section).replaceChildren(...glance(matching));
    count.textContent = `${whole(matching.length)} of ${counted(items.length, "row")}`;
    body.replaceChildren();
    shown = 0;
    showMore(wanted);
    if (!matching.length) {
      const words = items.length ? NO_MATCH : "These platforms have no graph in common.";
      body.append(html("tr", {}, html("td", { colspan: columns.length, class: "muted" }, words)));
    }
  }

  const table = html("table", { class: "results" }, html("thead", {}, html("tr", {}, headings)), body);
  toolbar.append(count);
  toolbar.after(html("div", { class: "scroll" }, table), more);
  filter.addEventListener("input", () => update(PAGE_ROWS));
  more.addEventListener("click", () => {
    // The button moves far down, or goes away, so the keyboard carries on from the first new row.
    const [first] = showMore(PAGE_ROWS);
    find(".name", first).focus();
  });
  return (newItems) => {
    items = newItems;
    update(PAGE_ROWS);
  };
}
