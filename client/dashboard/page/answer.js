// The three cards at the top, each of which answers one question.
//
// A finding has a `level` ("bad", "warn", "good" or "idle"), a `headline`, and perhaps a `note`.
import { byId, element, fill } from "./dom.js";

const LEVELS = ["bad", "warn", "good", "idle"];
const MAX_LINES = 3;

// Leads with the gravest finding, and among equals with the first. The others follow in small type.
export function showAnswer(id, question, findings) {
  const [first, ...others] = findings.toSorted(
    (a, b) => LEVELS.indexOf(a.level) - LEVELS.indexOf(b.level),
  );
  const shown = others.slice(0, others.length > MAX_LINES ? MAX_LINES - 1 : MAX_LINES);
  byId(id).className = `card answer ${first.level}`;
  fill(
    byId(id),
    element("h2", question),
    element("strong", first.headline),
    first.note ? element("p muted", first.note) : null,
    shown.map(({ level, headline }) => element(`p dot ${level}`, headline)),
    shown.length < others.length &&
      element("p muted", `and ${others.length - shown.length} more below`),
  );
}
