// Shows the page's header, and says when what it shows is not live: a server or the dashboard itself
// is away, or the chosen model is gone.
import { byId, element, fill } from "./dom.js";
import { ago, count, names, short, whole } from "./format.js";

// A rollback is announced for this many seconds.
const ANNOUNCE_FOR = 120;

// `poll` is the last answer, if there was one. `failure` says why there is no newer one: "gone" or
// "restarted". `run` is the chosen subject, if any.
export function showNotices(poll, failure, run) {
  const servers = poll?.servers ?? [];
  const answering = servers.filter(({ state }) => state === "ok");
  const where = servers.length > 1 ? count(servers.length, "shard") : servers[0]?.address;
  const [first] = answering;
  fill(byId("servers"), [where, first?.device, first?.release].filter(Boolean).join(" · "));
  let connection = ["good", "live"];
  if (answering.length < servers.length)
    connection = ["warn", `${answering.length} of ${servers.length} shards`];
  if (failure || answering.length === 0) connection = ["bad", "not connected"];
  fill(byId("connection"), element(`span dot ${connection[0]}`, connection[1]));

  const notices = failure
    ? [ownNotice(failure)]
    : [...serverNotices(servers), ...runNotices(poll, run)];
  fill(
    byId("notices"),
    notices.map(([level, headline, words]) =>
      element(`p notice ${level}`, element("strong", headline), " ", words),
    ),
  );
}

function ownNotice(failure) {
  return failure === "restarted"
    ? ["bad", "The dashboard was started again.", "Open the new address that it printed."]
    : [
        "bad",
        "The dashboard is not answering.",
        "Check that its command, and any tunnel to it, is still running.",
      ];
}

function serverNotices(servers) {
  const states = [
    ["away", "is away", "are away"],
    ["silent", "is not answering", "are not answering"],
    ["refusing", "refuses the dashboard", "refuse the dashboard"],
  ];
  return states.flatMap(([state, one, several]) => {
    const some = servers.filter((server) => server.state === state);
    if (some.length === 0) return [];
    const noun = servers.length === 1 ? "server" : some.length > 1 ? "shards" : "shard";
    const headline = `The ${noun} at ${names(some.map(({ address }) => address))} ${some.length > 1 ? several : one}.`;
    const [{ problem }] = some;
    return [["bad", headline, `This page keeps trying.${problem && ` The reason: ${problem}`}`]];
  });
}

function runNotices({ servers, subjects, detail }, run) {
  if (!run) return [];
  const name = `${run.kind} ${short(run.name)}`;
  const allAnswer = servers.every(({ state }) => state === "ok");
  if (!subjects.some(({ key }) => key === run.key)) {
    const words = run.detail
      ? "It was deleted, or lost in a restart. This is how it was last seen."
      : "";
    return allAnswer ? [["warn", `The server has no ${name}.`, words]] : [];
  }
  if (!detail) return [];
  const { shards, shardsHere, problem, time } = detail;
  const { rollback } = run;
  return [
    problem && ["warn", `Some of ${name} could not be read.`, problem],
    allAnswer &&
      shardsHere < shards && [
        "warn",
        `Only ${shardsHere} of the ${shards} parts of ${name} are here.`,
        "Either --server does not list every shard, or one has lost its state.",
      ],
    rollback && time - rollback.time < ANNOUNCE_FOR && rollbackNotice(name, rollback, time),
  ].filter(Boolean);
}

function rollbackNotice(name, { from, time, isCrash }, now) {
  const before = `The last version seen before was ${whole(from)}.`;
  if (!isCrash) return ["warn", `The ${name} was rolled back ${ago(now - time)}.`, before];
  return [
    "warn",
    `The server came back from a crash ${ago(now - time)}.`,
    `It rolled ${name} back to its checkpoint. ${before}`,
  ];
}
