// Lists the models and groups at the side of the page, each with a word on how it is doing.
import { byId, clipped, element, fill, filtered } from "./dom.js";
import { byName, count, duration, number, whole } from "./format.js";

const LONG_LIST = 12;
const MAX_LISTED = 100;
// A round that has been open for this many seconds is worth a look.
const LONG_OPEN = 30;
// A subject without members counts as active for this many milliseconds after a round.
const ACTIVE_FOR_MS = 30_000;

// Returns the poll's subjects, each with its kind and name, and with the active ones first.
// `before` is the last result.
export function sortSubjects(subjects, before = []) {
  const now = performance.now();
  const earlier = new Map(before.map((subject) => [subject.key, subject]));
  const complete = (subject) => {
    const { key, rounds, members } = subject;
    const steppedAt = rounds > earlier.get(key)?.rounds ? now : earlier.get(key)?.steppedAt;
    const isActive = members > 0 || now - steppedAt < ACTIVE_FOR_MS;
    const [kind, name] = key.split("/");
    return { ...subject, kind, name, steppedAt, isActive };
  };
  const rank = (subject) => (troubleOf(subject) || subject.isActive ? 0 : subject.rounds ? 1 : 2);
  return subjects
    .map(complete)
    .sort((a, b) => byName(b.kind, a.kind) || rank(a) - rank(b) || byName(a.name, b.name));
}

export function showSubjects(subjects, chosen) {
  byId("subjects").hidden = subjects.every(({ key }) => key === chosen);
  const matching = filtered(byId("subject-filter"), subjects, LONG_LIST);
  const section = (kind, title) => {
    const all = matching.filter((subject) => subject.kind === kind);
    const listed = all.filter(({ key }, i) => i < MAX_LISTED || key === chosen);
    return [
      all.length > 0 && element("h3", title),
      ...listed.map((subject) => linkTo(subject, subject.key === chosen)),
      all.length > listed.length &&
        element("p muted", `Filter to find ${whole(all.length - listed.length)} more.`),
    ];
  };
  fill(byId("subject-list"), section("model", "Models"), section("group", "All-reduce groups"));
}

function troubleOf({ saveError, lacksShard, notFinite, openFor }) {
  if (saveError) return ["bad", "cannot be saved"];
  if (lacksShard) return ["bad", "a shard is missing"];
  if (notFinite) return ["bad", "a metric is not finite"];
  return openFor > LONG_OPEN ? ["warn", `waiting ${duration(Math.round(openFor))}`] : null;
}

function linkTo(subject, isChosen) {
  const { key, name, rounds, members, metric, version } = subject;
  const progress = rounds > 0 || !version ? count(rounds, "round") : `version ${whole(version)}`;
  const figures = [metric ? `${metric[0]} ${number(Number(metric[1]))}` : progress];
  if (members) figures.push(count(members, "worker"));
  const [level, words] = troubleOf(subject) ?? [
    subject.isActive ? "good" : "idle",
    figures.join(" · "),
  ];
  const link = element("a", clipped(`div dot ${level}`, name), element("div muted clipped", words));
  link.href = `#${encodeURI(key)}`;
  if (isChosen) link.setAttribute("aria-current", "page");
  return link;
}
