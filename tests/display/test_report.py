"""`muster report`, as headless Chromium shows it."""

import os
import re
import shutil

import pytest

from muster.provenance.redaction import Redactor
from tests.support.steps import script

pytestmark = pytest.mark.integration

sync_api = pytest.importorskip("playwright.sync_api")

MARKUP = "</div><script>document.title = 'ran'</script><img src=x onerror=alert(1)> &amp;"
TRAIN = f"""
    if RANK == 0:
        print({MARKUP!r})
        print("signing in with", os.environ["MY_API_KEY"], "and hf_" + "a" * 34, "at https://me:hunter22@example.com")
    for step in range(1, 31):
        muster.progress(step, loss=1 / step, **{{"<b>x</b>": step}})
        time.sleep(0.08)
        if step == 15 and muster.attempt() == 1:
            time.sleep(3)
    print("needle of rank", RANK)
    time.sleep(60 * (1 - RANK))
    raise ValueError(f"<i>bad</i> batch {{muster.attempt()}}")
"""

CLIPPED_LABELS = """[...document.querySelectorAll("svg text")].filter((text) => {
    const inner = text.getBoundingClientRect(), outer = text.closest("svg").getBoundingClientRect();
    return inner.left < outer.left || inner.right > outer.right || inner.top < outer.top || inner.bottom > outer.bottom;
}).map((text) => text.textContent)"""


@pytest.fixture
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


def test_the_page_tells_the_whole_run_with_no_network_secret_or_markup(ws, browser):
    script(ws, TRAIN, imports="import muster")
    secret = {"MY_API_KEY": "0pen-sesame-42"}
    ws.muster("run", "-n", "2", "--max-restarts", "1", "--hang-warn", "1", "train.py", "my-flag", code=1, env=secret)
    path = ws.path / ws.muster("report", env=secret).stdout.strip()
    assert not re.search("0pen-sesame|hf_aaa|hunter22|my-flag|60 \\* ", path.read_text())

    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(path.as_uri())
    assert (requests, complaints) == ([path.as_uri()], [])
    assert page.title().endswith("train: failed")
    assert "ValueError: <i>bad</i> batch 2" in page.inner_text("#verdict")
    assert MARKUP in page.inner_text("#log")
    assert page.locator("img, b, #verdict i").count() == 0
    assert re.match(r"Useful time: [1-9]\d?%", page.inner_text("#useful"))
    assert all(page.locator(f".track .{kind}").count() for kind in ("starting", "useful", "stalled", "redone"))
    captions = [text.split()[0] for text in page.locator("figcaption:visible").all_inner_texts()]
    assert captions == ["loss", "<b>x</b>", "steps", "memory"]
    assert "30" in page.locator("svg:visible").first.locator("text").all_text_contents()
    assert page.evaluate(CLIPPED_LABELS) == []
    page.click("text=by time")
    assert "0s" in page.locator("svg:visible").first.locator("text").all_text_contents()
    assert page.evaluate(CLIPPED_LABELS) == []
    assert "MY_API_KEY" in page.inner_text("#record") and "python==3." in page.inner_text("#record")
    whole = ws.muster("report", "--with-arguments", "--with-patch", "-o", "-").stdout
    assert "my-flag" in whole and "60 * " in whole and not re.search("0pen-sesame|hunter22", whole.partition("Logs")[0])

    page.fill("#search", "NEEDLE")
    page.select_option("#rank", "1")
    assert page.locator("#log div:visible").all_inner_texts() == ["needle of rank 1"] * 2

    backgrounds = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert backgrounds[0] != backgrounds[1]


def test_the_hosts_differences_are_listed(ws, rig):
    ws.write("train.py", "import lib")
    for host, version in (("n1", "1.0"), ("n2", "2.0")):
        site = rig.local(host) / "report" / "site-packages"
        (site / f"lib-{version}.dist-info").mkdir(parents=True)
        (site / "lib.py").write_text("")
        (site / f"lib-{version}.dist-info" / "METADATA").write_text(f"Name: lib\nVersion: {version}\n")
        (site / f"lib-{version}.dist-info" / "RECORD").write_text("lib.py,,\n")
    env = {"PYTHONPATH": "/mnt/local/report/site-packages"}
    assert ws.run(*rig.on("n1"), "muster", "run", "--hosts", "n1,n2", "train.py", env=env).returncode == 0
    assert re.search(r"<td>lib</td><td>2.0</td><td>n2</td>", ws.muster("report", "-o", "-").stdout)


def test_a_run_that_never_started_has_a_page_too(ws):
    ws.write("train.py", "import no_such_module")
    ws.muster("run", "train.py", code=1)
    assert "no_such_module" in ws.muster("report", "-o", "-").stdout
    assert "cannot write" in ws.muster("report", "-o", os.path.join("no", "folder.html"), code=2).stderr


def test_a_key_in_megatrons_listing_is_hidden_and_a_loss_per_token_is_not():
    redact = Redactor({})
    assert redact("  wandb_key ........ 0123abcd") == "  wandb_key ........ ***"
    assert redact("loss per token: 2.345678") == "loss per token: 2.345678"
