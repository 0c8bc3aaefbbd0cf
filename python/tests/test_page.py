"""The dashboard in Chromium, on a sweep with three causes of failure and one task that hangs.

With ``SCREENSHOTS=FOLDER``, the tests leave pictures there.
"""

import contextlib
import http.server
import os
import re
import shutil
import signal
import threading
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import PATIENCE_S, require, wait_until
from playwright.sync_api import expect, sync_playwright

from whimbrel import Client, LocalCluster, performance_report, wait

HOSTILE = """<img src=x onerror="document.title=''"></script>"""
# The browser is to reach nothing but loopback.
FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]

expect.set_options(timeout=PATIENCE_S * 500)


def load(part):
    time.sleep(0.05)
    return bytes(200_000)


def merge(*parts):
    return sum(map(len, parts))


def wait_for_licence():
    time.sleep(3600)


def fit(row):
    print("fitting", row)
    if row == {"rate": 2, "depth": 2}:
        wait_for_licence()
    time.sleep(0.03)
    if row["depth"] == 0:
        raise ValueError(f"a depth of 0 leaves no tree to fit at rate {row['rate']}")
    return {1: 0.5, 2: 0.7, 3: 0.8, 4: 0.9}[row["depth"]] / row["rate"]


@pytest.fixture(scope="module")
def browser():
    require(shutil.which("chromium"), "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture
def visit(browser):
    """Opens a page. It must raise no error, break no rule of its policy, and ask no other host."""
    faults = []
    with contextlib.ExitStack() as stack:

        def visit(address, **options):
            context = browser.new_context(**{"viewport": {"width": 1400, "height": 1000}, **options})
            page = stack.enter_context(context).new_page()
            own = address.partition("#")[0].rpartition("/")[0]
            page.on("pageerror", faults.append)
            page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
            page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
            page.goto(address)
            return page

        yield visit
    assert not faults


@pytest.fixture(scope="module")
def sweep():
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=3, memory_limit="2GiB", dashboard_address=":0"
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        total = client.submit(merge, *client.map(load, range(12)))
        total.result()
        job = client.job(
            "sweep", fit, [{"rate": rate, "depth": depth} for rate in range(20) for depth in range(6)]
        )
        wait_until(lambda: sum(not future.done() for future in job.futures) == 1)
        yield SimpleNamespace(client=client, link=client.dashboard_link, job=job, total=total)


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def shoot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}.png", full_page=True)


def test_one_click_on_a_finding_reaches_the_stack_of_the_hung_task(sweep, visit):
    page = visit(sweep.link)
    expect(card(page, "Findings")).to_contain_text("has been running for")
    expect(card(page, "Progress")).to_contain_text("75 / 120")
    expect(card(page, "Workers")).to_contain_text("/ 2 GiB")
    expect(card(page, "Transfers")).to_contain_text("195 KiB")
    shoot(page, "overview")
    card(page, "Findings").get_by_role("link", name="Open the task").click()
    expect(card(page, "Stack")).to_contain_text("in wait_for_licence")
    expect(card(page, "Why")).to_contain_text("{'rate': 2, 'depth': 2}")
    expect(card(page, "Logs")).to_contain_text("fitting {'rate': 2, 'depth': 2}")
    shoot(page, "hung")


def test_errors_are_grouped_and_one_click_reaches_the_arguments_of_a_failure(sweep, visit):
    page = visit(sweep.link)
    causes = card(page, "Errors").locator(".cause")
    expect(causes).to_have_text(
        [re.compile(text) for text in ("^20 . (Key|Value)Error",) * 2 + ("^4 . Zero",)]
    )
    causes.last.get_by_role("link", name="'rate': 0").click()
    expect(card(page, "Failure")).to_contain_text("'rate': 0")
    expect(card(page, "Failure")).to_contain_text('/ row["rate"]')
    expect(card(page, "Attempts")).to_contain_text("ZeroDivisionError")
    shoot(page, "failure")


def test_the_stream_draws_the_running_task_and_a_click_on_it_opens_it(sweep, visit):
    page = visit(sweep.link)
    canvas = card(page, "Task stream").locator("canvas")
    expect(canvas).to_be_visible()
    [box] = canvas.evaluate("canvas => canvas.boxes.filter(box => box.bar.state === 'running')")
    place = {"x": box["x"] + box["width"] - 3, "y": box["y"] + 2}
    assert (
        canvas.evaluate(
            "(canvas, at) => canvas.getContext('2d').getImageData(at.x, at.y, 1, 1).data[3]", place
        )
        == 255
    )
    canvas.click(position=place)
    expect(page.get_by_role("heading", level=1)).to_have_text(box["bar"]["key"])


def test_a_drag_zooms_the_stream_in_and_fit_zooms_it_out(sweep, visit):
    page = visit(sweep.link)
    canvas = card(page, "Task stream").locator("canvas")
    expect(card(page, "Task stream")).to_contain_text("load")
    width = canvas.bounding_box()["width"]
    canvas.drag_to(
        canvas, source_position={"x": width - 40, "y": 5}, target_position={"x": width - 5, "y": 5}
    )
    expect(card(page, "Task stream")).not_to_contain_text("load")
    expect(card(page, "Task stream")).to_contain_text("running")
    page.get_by_role("button", name="Fit").click()
    expect(card(page, "Task stream")).to_contain_text("load")


def test_the_keyboard_alone_searches_and_walks_the_stream(sweep, visit):
    page = visit(sweep.link)
    card(page, "Task stream").locator("canvas").focus()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#tip")).to_contain_text("load-")
    # Focus outlasts the refreshes.
    for _ in range(2):
        with page.expect_response("**/overview*"):
            pass
    page.keyboard.press("Enter")
    expect(card(page, "Consumers")).to_contain_text(sweep.total.key)

    page.keyboard.press("/")
    page.keyboard.type("merge\n")
    expect(card(page, "Tasks").get_by_role("row")).to_have_count(2)
    for _ in range(20):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent") == sweep.total.key:
            break
    page.keyboard.press("Enter")
    expect(card(page, "Inputs").get_by_role("link")).to_have_count(12)


def test_a_search_finds_a_task_that_was_let_go_by_its_whole_key(sweep, visit):
    sweep.client.submit(abs, -1, key="let go").result()
    wait_until(lambda: "let go" not in sweep.client.who_has())
    page = visit(sweep.link)
    page.get_by_role("searchbox").fill("let go")
    page.keyboard.press("Enter")
    card(page, "Tasks").get_by_role("link", name="let go", exact=True).click()
    expect(card(page, "Attempts")).to_contain_text("finished")


def test_a_frame_of_the_flame_graph_can_be_widened(sweep, visit):
    page = visit(f"{sweep.link}#/profile")
    flame = card(page, "Where time went")
    expect(flame.get_by_role("button", name="load", exact=True).first).to_be_attached()
    flame.get_by_role("button", name="wait_for_licence").first.click()
    expect(flame.get_by_role("button")).to_have_text(["all", "fit", "wait_for_licence"])


def test_a_gang_shows_its_workers_and_leads_to_the_stack_of_a_rank(sweep, visit):
    gang = sweep.client.gang(lambda _: wait_for_licence(), size=2, spread=True)
    page = visit(sweep.link)
    expect(card(page, "Gangs")).to_contain_text(re.compile("running.*(0, 1|1, 0)It is a gang of 2"))
    shoot(page, "gangs")
    card(page, "Gangs").get_by_role("link", name=gang.key).click()
    card(page, "Ranks").get_by_role("link", name="rank-1").click()
    expect(card(page, "Stack")).to_contain_text("in wait_for_licence")
    gang.cancel()


def test_a_figure_works_in_the_frame_that_a_notebook_gives_it(sweep, visit, tmp_path):
    _, figure = sweep.client.get_task_stream(plot=True)
    (tmp_path / "notebook.html").write_text(figure._repr_html_(), encoding="utf-8-sig")
    frame = visit((tmp_path / "notebook.html").as_uri()).frame_locator("iframe")
    expect(card(frame, "Task stream").locator("canvas")).to_be_visible()
    frame.get_by_role("button", name="Dark").click()
    expect(frame.locator("body")).to_have_css("background-color", "rgb(18, 22, 27)")
    card(frame, "Errors").locator("li a").last.click()
    expect(card(frame, "Failure")).to_contain_text("ZeroDivisionError")
    frame.get_by_role("searchbox").fill("merge")
    frame.get_by_role("searchbox").press("Enter")
    expect(card(frame, "Tasks")).to_contain_text("search: merge")


@pytest.mark.parametrize(
    ("view", "title", "text"),
    [
        ("", "Task stream", "running"),
        ("errors", "Errors by cause", "ZeroDivisionError"),
        ("job?name=sweep", "Errors", "KeyError"),
        ("worker?name=1", "About", "127.0.0.1"),
        ("graph", "Tasks by function", "merge takes 12 inputs from load"),
        ("profile", "Where time went", "wait_for_licence"),
        ("task?key=nothing", "Nothing to show", "nothing"),
    ],
)
def test_each_view_fits_a_narrow_dark_window(sweep, visit, view, title, text):
    page = visit(f"{sweep.link}", viewport={"width": 380, "height": 700}, color_scheme="dark")
    page.evaluate("view => location.hash = `#/${view}`", view)
    expect(card(page, title)).to_contain_text(text)
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 22, 27)")
    name = view.partition("?")[0] or "overview"
    shoot(page, f"narrow-{name}")
    page.get_by_role("button", name="Light").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 244, 240)")
    page.set_viewport_size({"width": 1400, "height": 700})
    shoot(page, f"wide-{name}")


def test_it_works_behind_a_proxy_with_a_prefix(sweep, visit):
    origin, _, query = sweep.link.partition("/?")

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            assert self.path.startswith("/user/proxy/8787/")
            request = urllib.request.Request(
                origin + self.path.removeprefix("/user/proxy/8787"), headers=dict(self.headers)
            )
            with contextlib.suppress(ConnectionError), urllib.request.urlopen(request) as answer:
                self.send_response_only(answer.status)
                for header in answer.headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(answer.read())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,)).start()
        try:
            page = visit(f"http://127.0.0.1:{proxy.server_port}/user/proxy/8787/?{query}")
            card(page, "Workers").get_by_role("link", name="0").click()
            expect(card(page, "About")).to_contain_text("Address")
            page.close()
        finally:
            proxy.shutdown()


def test_retry_and_cancel_work_and_what_users_write_stays_text(daemons, visit, tmp_path):
    def shout(text, path):
        print(text)
        if not path.exists():
            raise ValueError(text)
        time.sleep(3600)

    shout.__name__ = shout.__qualname__ = HOSTILE
    scheduler = daemons.scheduler("--dashboard-address", "127.0.0.1:0")
    daemons.worker(scheduler.address, "--name", HOSTILE)
    with Client(scheduler.address) as client:
        with performance_report(tmp_path / "report.html"):
            future = client.submit(shout, HOSTILE, tmp_path / "mended", key=HOSTILE)
            wait(future)
        page = visit(client.dashboard_link)
        for title in ("Workers", "Progress", "Errors"):
            expect(card(page, title)).to_contain_text(HOSTILE)
        assert page.locator("img").count() == 0
        card(page, "Errors").locator("li a").click()
        for title in ("Why", "Failure", "Logs"):
            expect(card(page, title)).to_contain_text(HOSTILE)
        assert (page.locator("img").count(), page.title()) == (0, f"{HOSTILE} · Whimbrel")

        (tmp_path / "mended").touch()
        page.get_by_role("button", name="Retry").click()
        expect(card(page, "Stack")).to_contain_text("in shout")
        # The second half of a double click, or a key held down, now meets Cancel.
        posted = []
        page.on("request", lambda request: request.method == "POST" and posted.append(request.url))
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Cancel").dispatch_event("click", {"detail": 2})
        with page.expect_response("**/stack*"):
            pass
        assert not posted
        page.get_by_role("button", name="Cancel").click()
        wait_until(future.cancelled)

        scheduler.send_signal(signal.SIGSTOP)
        expect(page.get_by_role("alert")).to_contain_text("connection to the scheduler is lost")
        shoot(page, "lost")
        scheduler.send_signal(signal.SIGCONT)
        expect(page.get_by_role("alert")).to_be_hidden()
    daemons.close()

    report = visit((tmp_path / "report.html").as_uri(), offline=True)
    expect(card(report, "Task stream").locator("canvas")).to_be_visible()
    card(report, "Errors").locator("li a").click()
    expect(card(report, "Failure")).to_contain_text(HOSTILE)
    assert (report.locator("img").count(), report.get_by_role("button", name="Retry").count()) == (0, 0)
    shoot(report, "report")
