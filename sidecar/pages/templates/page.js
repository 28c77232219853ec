const $ = (selector) => document.querySelector(selector);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const PATIENCE_MS = 15000;
const sorts = new Map(); // By table id: the column, and 1 or -1.
let pointer = null;

function sortRows(table) {
  if (!sorts.has(table.id)) return;
  const [column, direction] = sorts.get(table.id);
  const key = (row) => {
    const cell = row.cells[column];
    return cell.dataset.value === undefined ? cell.textContent : parseFloat(cell.dataset.value);
  };
  const compare = (a, b) =>
    typeof a === "string"
      ? direction * a.localeCompare(b, "en", { numeric: true })
      : isNaN(a) - isNaN(b) || direction * (a - b) || 0;
  const body = table.tBodies[0];
  body.append(...[...body.rows].sort((a, b) => compare(key(a), key(b))));
  all("th", table).forEach((heading, index) => {
    heading.ariaSort = index !== column ? null : direction > 0 ? "ascending" : "descending";
  });
}

function filterRows() {
  const wanted = $("#filter")?.value.trim().toLowerCase() ?? "";
  for (const row of all("#layers tbody tr")) {
    row.hidden = !all(".text", row).some((cell) => cell.textContent.toLowerCase().includes(wanted));
  }
}

const tipsOf = (plot) => (plot.tips ??= JSON.parse(plot.dataset.tips));

// The place under the pointer, in the chart that it is over.
function placeAt({ clientX, clientY }) {
  const plot = document.elementFromPoint(clientX, clientY)?.closest(".plot");
  if (!plot) return null;
  const box = plot.getBoundingClientRect();
  const index = Math.floor(((clientX - box.left) / box.width) * tipsOf(plot).length);
  return tipsOf(plot)[index] ? { plot, index, row: Number(plot.dataset.first) + index } : null;
}

function showTip() {
  const place = pointer && placeAt(pointer);
  const tip = $("#tip");
  tip.hidden = !place;
  for (const cursor of all(".cursor")) cursor.style.left = "";
  if (!place) return;
  const { plot, index } = place;
  for (const other of all(".plot", plot.closest("#depth, #history") ?? plot.parentElement)) {
    const share = (place.row - other.dataset.first + 0.5) / tipsOf(other).length;
    if (share > 0 && share < 1) other.querySelector(".cursor").style.left = `${100 * share}%`;
  }
  const line = (textContent) => Object.assign(document.createElement("div"), { textContent });
  tip.replaceChildren(...tipsOf(plot)[index].map(line));
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  tip.style.left = `${Math.max(8, Math.min(pointer.clientX + 14, room))}px`;
  tip.style.top = `${Math.max(8, pointer.clientY - tip.offsetHeight - 14)}px`;
}

function replacePage(fresh) {
  const [filter, scroll] = [$("#filter"), $(".scroll")];
  const [focused, top, left] = [document.activeElement === filter, scroll?.scrollTop, scroll?.scrollLeft];
  $("#page").replaceWith(fresh.querySelector("#page"));
  document.title = fresh.title;
  if (filter) $("#filter")?.replaceWith(filter);
  if (focused) filter.focus({ preventScroll: true });
  all(".sortable").forEach(sortRows);
  filterRows();
  $(".scroll")?.scrollTo(left, top);
  showTip();
}

async function refresh() {
  try {
    const reply = await fetch(location.href, { cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
    const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
    if (!reply.ok || !fresh.querySelector("#page")) throw new Error(reply.statusText);
    // Text that is being copied stays in place, unless the verdict has changed.
    const copying = !getSelection().isCollapsed && fresh.title === document.title;
    if (!copying) replacePage(fresh);
    $("#stale").hidden = true;
  } catch {
    $("#stale").hidden = false;
    document.title = "no answer";
  }
  refreshLater();
}

function refreshLater() {
  const seconds = $("#page").dataset.refresh;
  if (seconds) setTimeout(refresh, 1000 * seconds);
}

document.addEventListener("input", filterRows);
document.addEventListener("scroll", showTip);
document.addEventListener("pointermove", (event) => {
  pointer = event;
  showTip();
});
document.addEventListener("click", (event) => {
  const heading = event.target.closest(".sortable th");
  if (heading) {
    const table = heading.closest("table");
    const first = heading.cellIndex === 0 || heading.matches(".text") ? 1 : -1;
    const [column, direction] = sorts.get(table.id) ?? [];
    sorts.set(table.id, [heading.cellIndex, column === heading.cellIndex ? -direction : first]);
    sortRows(table);
  }
  const place = event.target.closest("#depth") && placeAt(event);
  if (place) {
    const row = $(`#layers td:first-child[data-value="${place.row}"]`)?.parentElement;
    row?.scrollIntoView({ block: "center" });
    row?.animate([{ background: "var(--band)" }, {}], 2000);
  }
});

// A long table opens at its first finding.
const flagged = $(".scroll .flagged");
const table = flagged?.closest(".scroll");
if (flagged?.offsetTop > table?.clientHeight - 100) table.scrollTop = flagged.offsetTop - table.clientHeight / 3;
refreshLater();
