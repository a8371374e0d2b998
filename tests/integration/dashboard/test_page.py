"""The dashboard's page in headless Chromium, on real servers."""

import math

import pytest
import torch
from support.dashboard import Browser
from support.server import eventually, run
from support.stubs import Stream, seconds
from support.tables import queue, replay

from gradwire.v1.reduce_pb2 import REPLY_NONE

W = {"w": [1.0]}
LEARNING, WORKERS, HEALTH = "#learning-answer", "#workers-answer", "#health-answer"
CHARTS = "#charts figcaption"


@pytest.fixture(scope="module")
def _browser():
    browser = Browser()
    yield browser
    browser.driver.quit()


@pytest.fixture
def page(_browser, dashboard):
    """The browser. Each test also checks that no script failed or broke the content policy."""
    _browser.errors()
    yield _browser
    errors = _browser.errors()
    _browser.driver.get("about:blank")
    assert errors == []


def has_color(page, selector, name):
    """Whether the first canvas that matches has a pixel of one of style.css's colors."""
    return page.run(
        """const canvas = document.querySelector(arguments[0]);
        if (!canvas) return false;
        const color = getComputedStyle(canvas).getPropertyValue(arguments[1]);
        const wanted = [1, 3, 5].map((at) => parseInt(color.slice(at, at + 2), 16));
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        for (let i = 0; i < data.length; i += 4)
          if (wanted.every((value, k) => Math.abs(data[i + k] - value) < 3)) return true;
        return false;""",
        selector,
        f"--{name}",
    )


def fits_its_window(page):
    return page.run("const root = document.documentElement; return root.scrollWidth <= innerWidth")


def test_a_run_from_before_its_model_exists_until_it_is_deleted(start, dashboard, page):
    api = start()
    board = dashboard(api)
    page.open(board.url)
    page.shows("main", "No models yet", "Nothing is close to a limit")

    api.train(W)
    for step in range(30):
        api.step(W, metrics={"loss": 30 - step, "accuracy": step})
    page.shows(CHARTS, "loss 1", "accuracy 29", "gradient norm 1", "steps a second")
    page.shows(LEARNING, "loss is falling", "From 29.5 to 1.5 in 30 rounds")
    page.shows(HEALTH, "A crash would lose the whole model")
    assert (page.texts("#empty"), page.driver.title) == ([], "m · Gradwire")
    eventually(lambda: has_color(page, ".plot canvas", "accent"))
    page.use_scheme("dark")
    assert page.run("return getComputedStyle(document.body).backgroundColor") == "rgb(14, 17, 22)"
    eventually(lambda: has_color(page, ".plot canvas", "accent"))

    for _ in range(2):
        api.step({"w": [math.nan]})
    api.step(W, metrics={"loss": math.nan})
    page.shows(LEARNING, "loss is NaN", "since round 33")
    page.shows("#worker-rows", "2 with NaN")
    api.delete()
    page.shows("#notices", "The server has no model m")
    api.train(W)
    api.step(W, metrics={"reward": 7})
    page.shows(LEARNING, "reward is 7")
    assert (page.texts("#notices p"), page.texts(CHARTS)) == ([], ["reward 7", "gradient norm 1"])

    loaded = page.run("return performance.getEntriesByType('resource').map((each) => each.name)")
    assert [url for url in loaded if not url.startswith(board.url)] == []
    assert any("&round=30" in url for url in loaded)


def test_it_names_an_outlier(api, dashboard, page):
    api.train(W, round={"size": 3})
    api.round(W, W, W)
    page.open(dashboard(api).url)
    page.shows(LEARNING, "The workers report no metrics")
    assert "outlier" not in " ".join(page.texts(WORKERS))
    for _ in range(2):
        api.round(W, {"w": [3e6]}, W)
    page.shows(WORKERS, "b is an outlier", "In round 3", "b had norm 3e6", "the others norm 1 and")
    page.shows("#worker-rows > :nth-child(2)", "outlier in 2 rounds")


def test_it_names_who_is_awaited_who_missed_rounds_and_who_left(api, dashboard, page):
    api.train(W, round={"size": 3})
    members = {name: api.join(name) for name in ("a", "b", "c")}
    api.round(W, W, W)
    api.configure(round={"size": 3, "min_size": 1, "timeout": seconds(0.01)}, replace=True)
    api.step(W, "a")
    api.configure(round={"size": 3}, replace=True)
    waiting = api.start_step(W, "a")
    members["c"].cancel()
    page.open(dashboard(api).url)
    page.shows("#open-round", "has 1 of 3", "waits for b and c")
    page.shows(WORKERS, "Waiting", "for b and c", "b missed rounds", "c left")
    page.shows("#changes", "c left", "joined")
    rows = [f"#worker-rows > :nth-child({row}) canvas" for row in (1, 2)]
    assert [has_color(page, row, "cell-missed") for row in rows] == [False, True]
    # The second of the row's 64 cells is round 2.
    page.run(
        """const canvas = document.querySelector(arguments[0]);
        const { left, top, width } = canvas.getBoundingClientRect();
        const place = { clientX: left + (1.5 * width) / 64, clientY: top + 5 };
        canvas.dispatchEvent(new PointerEvent("pointermove", place));""",
        rows[1],
    )
    page.shows("#tooltip", "b round 2: missed")
    api.push(W)
    waiting.result()
    for member in members.values():
        member.cancel()


def test_it_warns_of_memory_and_slow_readers(start, dashboard, page):
    api = start("--memory-limit=112MiB")
    downloads = []
    for _ in range(3):
        api.push({"w": torch.zeros(8 << 20)})
        downloads.append(api.stall_a_pull())
    page.open(dashboard(api).url)
    page.shows(HEALTH, "Memory is 86% full", "Slow readers hold 2 old versions")
    page.shows(LEARNING, "The server does not train it")
    for download in downloads:
        download.cancel()


def test_stragglers_are_told_from_noise(api, dashboard, page):
    page.open(dashboard(api).url)

    def headline(latenesses, period):
        """The finding for workers that are always this late. Real ones' timing would vary."""
        return page.driver.execute_async_script(
            """const [latenesses, period, done] = arguments;
            const modules = Promise.all([import("./run.js"), import("./worker_findings.js")]);
            modules.then(([{ Run }, { workerFindings }]) => {
              const numbers = [1, 2, 3, 4, 5];
              const times = numbers.map((round) => round * period);
              const events = numbers.flatMap((round) =>
                latenesses.map((late, i) => [`w${i}`, "applied", round, round * period, late, 0]));
              const rounds = { numbers, times, norms: numbers, skipped: [], metrics: [] };
              rounds.outliers = [];
              const run = new Run("model/m");
              run.update({ rounds, events, members: [], time: times[4], next: {} });
              done(workerFindings(run, run.attendance.summarize())[0].headline);
            });""",
            latenesses,
            period,
        )

    assert headline([0, 0.01, 0.02, 0.6], 1) == "w3 is slow"
    assert headline([0.5, 0], 1) == "w0 is slow"
    assert headline([0, 0.01, 0.02, 0.1], 1) == "All 4 workers keep up"
    assert headline([0, 0.3, 0.6, 0.8], 1) == "All 4 workers keep up"
    assert headline([0, 0.004], 0.005) == "Both workers keep up"


def test_asynchronous_models_groups_readers_and_tables(start, dashboard, page):
    api = start()
    first = api.train(W, max_staleness=2)
    api.pull(worker="evaluator")
    for _ in range(4):
        api.step(W, "quick")
    api.step(W, "behind", base=first)
    fetch = api.start_pull(worker="sampler", holds=3, have={"number": 5}, wait={"seconds": 60})
    for step in range(1, 13):
        api.all_reduce(W, "rank-0", size=1, step=step, metrics={"reward": step})
    rollouts, rows = queue(api, capacity=1, name="rollouts"), replay(api, name="rows")
    rollouts.put({"x": 1})
    rows.put({"x": torch.zeros(25)})
    page.open(dashboard(api).url)
    page.shows("#heading", "m version 5", "asynchronous")
    page.shows(WORKERS, "behind sent gradients too stale to count")
    page.shows("#health", "evaluator 1 (4 behind)", "sampler 3 (2 behind), subscribed")
    fetch.cancel()
    page.shows(HEALTH, "Queue rollouts is full")
    page.shows("#tables", "rollouts queue 1 of 1", "rows replay 25 of 100")

    def flows_out():
        rows.sample(8)
        return page.texts("#tables tr:nth-child(3) td.number")[1] not in ("0", "\N{EN DASH}")

    eventually(flows_out)
    page.find('a[href="#group/g"]').click()
    page.shows("#heading", "g all-reduce group · 12 rounds")
    page.shows(LEARNING, "reward is rising")
    page.shows("#worker-rows", "rank-0")
    assert [title.split()[0] for title in page.texts(CHARTS)] == ["reward", "rounds"]


def test_lent_items_leave_room_and_drops_have_their_cause(start, dashboard, page):
    api = start()
    table = queue(api, capacity=3)
    for _ in range(3):
        table.put({})
    page.open(dashboard(api).url)
    page.shows(HEALTH, "Queue q is full")
    loan = table.drain()
    table.put({}, group="g", group_size=2)
    page.shows("#tables", "3 lent, 1 in incomplete groups")
    page.shows(HEALTH, "Nothing is close to a limit")

    def names_the_cause():
        table.put({}, produced_by={"number": 1})
        table.drain(not_older_than={"number": 2}).end()
        return "Queue q is dropping stale items" in " ".join(page.texts(HEALTH))

    eventually(names_the_cause)
    loan.cancel()


def test_a_rollback_by_hand_is_not_called_a_crash(start, dashboard, page, tmp_path):
    api = start(f"--state-dir={tmp_path}", "--checkpoint-seconds=0")
    api.train(W)
    api.step(W)
    page.open(dashboard(api).url)
    page.shows("#heading", "m version 2")
    assert run("gradwire", "rollback", "m", "--version=1", "--server", api.address).returncode == 0
    page.shows("#notices", "The model m was rolled back", "before was 2")


def test_it_says_what_is_away_and_follows_a_rollback(start, dashboard, page, tmp_path):
    api, other = start(f"--state-dir={tmp_path}", "--checkpoint-seconds=0"), start()
    api.train(W)
    for _ in range(20):
        api.step(W, metrics={"lost": 1})
    board = dashboard(api, other)
    page.open(board.url)
    page.shows("#health", "A crash would lose 20 versions", other.address)

    other.server.kill()
    page.shows("#notices", f"The shard at {other.address} is away")
    page.shows("#connection", "1 of 2 shards")
    eventually(lambda: page.texts(".outdated") == [])
    api.server.kill()
    page.shows("#connection", "not connected")
    page.shows(".outdated", "lost 1")

    api = start(f"--state-dir={tmp_path}", listen=api.address)
    api.step(W, metrics={"loss": 5})
    page.shows("#notices", "came back from a crash", "before was 21")
    page.shows(CHARTS, "loss 5")
    assert page.texts(CHARTS) == ["loss 5", "gradient norm 1"]

    assert board.stop()
    page.shows("#notices", "The dashboard is not answering")
    dashboard(api, port=board.port)
    page.shows("#notices", "Open the new address")


def test_hostile_names_and_numbers_stay_text_in_a_narrow_window(api, dashboard, page):
    long, markup = "x" * 128, "<img src=x onerror=alert(1)>"
    api.train(W, model=long)
    for i in range(12):
        extremes = {"huge": (-1) ** i * 1.7e308, "tiny": 5e-324 * i, "__proto__": math.inf}
        api.step(W, long, model=long, metrics={markup: i, "": 3, "\u202eab": 0, **extremes})
    queue(api, name=long)
    page.open(f"{dashboard(api).url}#model/{long}", width=360, height=4000)
    page.shows(CHARTS, f"{markup} 11", "huge -1.7e308", "__proto__ Infinity", "\ufffdab")
    eventually(lambda: len(page.texts(".plot canvas")) == 8)
    assert (page.texts("main img"), fits_its_window(page)) == ([], True)
    page.find("#log-scale").click()
    page.run("location.hash = arguments[0]", f"model/{markup}%")
    page.shows("#notices", "The server has no model", "onerror")
    assert (page.texts("#notices img"), fits_its_window(page)) == ([], True)


def test_many_workers_metrics_and_models_make_a_small_page(start, dashboard, page):
    api = start()
    api.train(W, round={"size": 256})
    call = Stream(api.reduce.Step)
    for i in range(512):
        metrics = {f"metric-{i // 256}-{k}": k for k in range(64)} if i % 256 == 0 else {}
        gradient = {"w": [math.nan]} if i % 256 == 200 else W
        call.send(*api.step_requests(gradient, f"w{i % 256}", reply=REPLY_NONE, metrics=metrics))
    call.close()
    list(call.call)
    for i in range(150):
        api.push(W, f"other-{i}")
    page.open(dashboard(api).url)
    page.shows(WORKERS, "w200 sent NaN")
    page.shows("#workers", "256 workers", "248 others")
    page.shows("#subjects", "Filter to find 51 more")
    assert (page.texts("#worker-rows .dot")[0], len(page.texts(CHARTS))) == ("w200", 8)

    page.find("#worker-filter").send_keys("w25")
    page.find("#subject-filter").send_keys("-149")
    assert page.texts("#worker-rows .dot") == ["w25", *(f"w{i}" for i in range(250, 256))]
    assert page.texts("#subjects .dot") == ["other-149"]
    page.find("#more-charts").click()
    assert len(page.texts(CHARTS)) == 130
    eventually(lambda: len(page.texts(".plot canvas")) > 8)
    assert len(page.texts(".plot canvas")) < 40
