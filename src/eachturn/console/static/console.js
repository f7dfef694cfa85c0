// Local times, live updates and the keyboard. Every page also works without this.

const main = document.querySelector("main");
const stale = document.getElementById("stale");
const zoneButton = document.getElementById("zone");
const announcer = document.getElementById("announcer");
const UNITS = [["day", 86400], ["hour", 3600], ["minute", 60]];
const PATIENCE = 20_000;
const QUIET_BETWEEN_ANNOUNCEMENTS = 10_000;

let inUtc = localStorage.getItem("eachturn-utc") === "yes";
// The items that later pages of jobs add to this page's ranked list.
let later = [];
let updatedAt = new Date();
let announcedAt = -Infinity;
let announced = statesShown();

function timeOfDay(moment) {
  return moment.toLocaleTimeString(undefined, { hourCycle: "h23", ...(inUtc ? { timeZone: "UTC" } : {}) });
}

// `now` is the server's, since `eachturn dev` can move its clock.
function showTimes(root, now) {
  const parts = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  const zone = inUtc ? { timeZone: "UTC", timeZoneName: "short" } : {};
  const thisYear = new Intl.DateTimeFormat(undefined, { ...parts, ...zone });
  const otherYear = new Intl.DateTimeFormat(undefined, { ...parts, ...zone, year: "numeric" });
  const whole = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long", timeZone: zone.timeZone });
  const relative = new Intl.RelativeTimeFormat("en", { style: "short" });
  for (const element of root.querySelectorAll("time[datetime]")) {
    const moment = new Date(element.dateTime);
    const seconds = (moment - now) / 1000;
    const [unit, length] = UNITS.find(([, size]) => Math.abs(seconds) >= size) ?? [];
    if (inUtc || !("relative" in element.dataset)) {
      element.textContent = (moment.getFullYear() === now.getFullYear() ? thisYear : otherYear).format(moment);
    } else if (unit) {
      element.textContent = relative.format(Math.round(seconds / length), unit);
    } else {
      element.textContent = seconds > 0 ? "within a minute" : "just now";
    }
    element.title = whole.format(moment);
  }
}

// Changes `old` to match `fresh` in place, which keeps scroll, focus, selection, typing and opened details.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.dataset.rest && old.dataset.rest === fresh.dataset.rest) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "tabindex" && old === document.activeElement) continue;
    if (name === "open" || name === "aria-busy" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  // Links are matched by target, so that the one in focus never turns into another.
  const keyOf = (node) => `${node.nodeName} ${node.getAttribute?.("id") ?? node.getAttribute?.("href") ?? ""}`;
  const unused = Map.groupBy(old.childNodes, keyOf);
  const pairs = [...fresh.childNodes].map((child) => [unused.get(keyOf(child))?.shift(), child]);
  for (const child of [...unused.values()].flat()) child.remove();
  let next = old.firstChild;
  for (const [kept, child] of pairs) {
    if (kept) morph(kept, child);
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? child, next);
  }
}

// Morphs, and keeps the focus. If its element has gone, the focus goes to the nearest one that held it.
function update(old, fresh) {
  const holders = [];
  for (let one = document.activeElement; one; one = one.parentElement) holders.push(one);
  morph(old, fresh);
  const kept = holders.find((one) => one.isConnected);
  if (!kept || kept === document.activeElement) return;
  if (kept.tabIndex < 0) kept.tabIndex = -1;
  kept.focus({ preventScroll: true });
}

// What the page's marked elements say. `data-announce` may hold words to say in place of the element's own.
function statesShown() {
  const marked = [...main.querySelectorAll("[data-announce]")];
  return marked.map((one) => (one.dataset.announce || one.textContent).replace(/\s+/g, " ").trim());
}

// Tells a screen reader what is new. A change that comes soon after the last waits, and only its latest state is said.
function announce() {
  if (performance.now() - announcedAt < QUIET_BETWEEN_ANNOUNCEMENTS) return;
  const states = statesShown();
  const news = states.filter((state) => !announced.includes(state));
  announced = states;
  if (!news.length) return;
  announcer.textContent = news.join(". ");
  announcedAt = performance.now();
  setTimeout(announce, QUIET_BETWEEN_ANNOUNCEMENTS + 100);
}

// Returns one of the console's pages with its times in words, or throws an error that says why not.
async function fetchPage(link) {
  let response, page;
  try {
    const options = { headers: { "X-Eachturn-Live": "1" }, redirect: "manual", signal: AbortSignal.timeout(PATIENCE) };
    response = await fetch(link, options);
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    throw new Error("The console does not answer.");
  }
  if (response.type === "opaqueredirect") throw new Error("Reload the page to sign in again.");
  const now = page.querySelector("main")?.dataset.now;
  if (!response.ok || !now) throw new Error(page.getElementById("reason")?.textContent ?? "The answer was an error.");
  showTimes(page, new Date(now));
  return page;
}

// Waits that long, and then until the page is looked at.
async function pause(seconds) {
  await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
  if (!document.hidden) return;
  await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
}

// A page that shows the newest of something names it in `data-pinned`, so that an update does not replace it.
async function keepLive() {
  while (main.dataset.live) {
    await pause(main.dataset.live);
    let said = "";
    try {
      const page = await fetchPage(main.querySelector("[data-pinned]")?.dataset.pinned ?? location.href);
      page.querySelectorAll("[data-ranked]").forEach(mergeLater);
      update(main, page.querySelector("main"));
      const [banner, freshBanner] = [document, page].map((one) => one.getElementById("banner"));
      if (banner && freshBanner) update(banner, freshBanner);
      document.title = page.title;
      updatedAt = new Date();
      announce();
    } catch (error) {
      said = `Not live: these figures are from ${timeOfDay(updatedAt)}. ${error.message}`;
    }
    if (stale.textContent !== said) stale.textContent = said;
    stale.hidden = !said;
    document.body.classList.toggle("is-stale", Boolean(said));
  }
}

// Puts the later pages' items into a ranked list, in place of those from the last look, and sorts it worst first.
function mergeLater(list) {
  const items = [...list.querySelectorAll(":scope > :not([data-later])"), ...later.map((one) => one.cloneNode(true))];
  list.replaceChildren(...items.sort((one, other) => one.dataset.rank - other.dataset.rank));
  return list;
}

// A page covers only so many jobs. This adds what the later pages list, and looks again each minute.
async function keepGathering() {
  for (let rest; (rest = document.getElementById("rest")); await pause(60)) {
    const gathered = Object.assign(document.createElement("div"), { id: "rest" });
    const line = Object.assign(document.createElement("p"), { className: "rest" });
    const first = rest.dataset.rest;
    const ranked = [];
    try {
      for (let link = first; link; ) {
        const page = await fetchPage(link);
        gathered.append(...page.querySelectorAll("[data-part]"));
        ranked.push(...page.querySelectorAll("[data-ranked] > *"));
        link = page.querySelector("a[rel=next]")?.getAttribute("href");
      }
      for (const item of ranked) item.dataset.later = "";
      later = ranked;
      for (const list of main.querySelectorAll("[data-ranked]")) update(list, mergeLater(list.cloneNode(true)));
      const count = main.querySelectorAll("[data-ranked] > *").length;
      const isClear = !count && !gathered.hasChildNodes() && !main.querySelector("[data-part]:not(#rest *)");
      const total = count ? `${count.toLocaleString("en")} ${count === 1 ? "item" : "items"}. ` : "";
      line.textContent = `${isClear ? "Nothing. " : total}Every job was checked at ${timeOfDay(new Date())}.`;
    } catch (error) {
      line.textContent = `Not every job could be looked at. ${error.message}`;
    }
    gathered.append(line);
    update(rest, gathered);
    rest.dataset.rest = first;
  }
}

function showZone() {
  zoneButton?.setAttribute("aria-pressed", inUtc);
  document.getElementById("zone-name").textContent = inUtc ? "UTC" : Intl.DateTimeFormat().resolvedOptions().timeZone;
  showTimes(document, new Date(main.dataset.now));
}

function markPicked() {
  const links = [...document.querySelectorAll('.picker a[href^="#"]')];
  const picked = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) link.ariaCurrent = link === picked ? "true" : null;
}

zoneButton?.removeAttribute("hidden");
zoneButton?.addEventListener("click", () => {
  inUtc = !inUtc;
  localStorage.setItem("eachturn-utc", inUtc ? "yes" : "no");
  showZone();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.closest("input, textarea, select")) return;
  event.preventDefault();
  document.getElementById("find")?.select();
  document.getElementById("find")?.focus();
});
document.addEventListener("submit", (event) => event.target.setAttribute("aria-busy", "true"));
window.addEventListener("pageshow", () => {
  for (const form of document.forms) form.removeAttribute("aria-busy");
});
window.addEventListener("hashchange", markPicked);

showZone();
markPicked();
keepLive();
keepGathering();
