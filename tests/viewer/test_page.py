"""The page in a real browser. Every test also fails on an error in its console, or on a request for anything."""

import json
import math
import re
import tarfile
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

import rlx
from experiments.harness import browser
from rlx.viewer import completions
from tests.viewer.made_up import completion, write_run, write_sweep

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(browser.MISSING), reason=str(browser.MISSING))]

MARKUP = "</script><!--<script><img src=x><b>$$x$$ &amp; ${data} \u2028"


class Page:
    def __init__(self, chromium):
        self.chromium = chromium

    def open(self, folder, **place):
        self.chromium.get("about:blank")
        self.chromium.get(f"{Path(rlx.view(folder)).as_uri()}#{urlencode(place, doseq=True)}")

    def run(self, script, *arguments):
        browser.wait(self.chromium)
        # As ASCII, since the driver cannot carry half of a surrogate pair.
        escape = r"(c) => '\\u' + c.charCodeAt(0).toString(16).padStart(4, '0')"
        call = f"return JSON.stringify({script}).replace(/[^ -~]/g, {escape})"
        return json.loads(self.chromium.execute_script(call, *arguments))

    def texts(self, selector):
        return self.run("[...document.querySelectorAll(arguments[0])].map((x) => x.textContent)", selector)

    def find(self, selector):
        browser.wait(self.chromium)
        return self.chromium.find_element("css selector", selector)

    def point_at(self, selector, x=0, y=0):
        return ActionChains(self.chromium, duration=0).move_to_element_with_offset(self.find(selector), x, y)

    def press(self, key):
        browser.wait(self.chromium)
        ActionChains(self.chromium).send_keys(key).perform()

    def drawn(self, column):
        """Return a column of the data that Bokeh draws in the first chart."""
        sources = "[...charts.values()][0].plot.renderers.map((each) => each.data_source.data)"
        return self.run(f"{sources}.flatMap((data) => data[arguments[0]] ?? [])", column)


@pytest.fixture(scope="module")
def chromium():
    with browser.start() as started:
        started.get("about:blank")
        started.get_log("performance")
        yield started


@pytest.fixture
def page(chromium):
    yield Page(chromium)
    assert [entry["message"] for entry in chromium.get_log("browser") if entry["level"] != "INFO"] == []
    events = [json.loads(entry["message"])["message"] for entry in chromium.get_log("performance")]
    asked = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    assert {url.rpartition("/")[2] for url in asked if not url.startswith("data:")} == {"view.html"}


@pytest.fixture
def run(tmp_path):
    """Steps 2, 4, ... 10 have a right and a wrong answer in each of two groups. The wrong one changes at step 8."""
    rows = [
        completion(step, group, tokens, reward, advantage=reward - 0.5, **{"rewards/brevity": step / 10})
        for step in range(2, 11, 2)
        for group in (0, 1)
        for tokens, reward in ((["Wa", "it (a", "h)"] if step >= 8 else ["no"], 0.0), (["yes"], 1.0))
    ]
    advice = [{"step": 6, "text": "Every group ties. Try --temperature 1.2"}]
    return write_run(tmp_path / "run", rollouts=rows, summary={"advice": advice}, fork="parent@3", prompts_per_step=8)


def test_a_step_is_chosen_by_the_keys_the_slider_a_curve_or_the_advice(page, run):
    page.open(run)
    assert page.texts(".prompt") == ["prompt 10.0", "prompt 10.1"]
    assert page.texts("#count") == ["2 of the step's 8 groups, 4 completions"]
    assert page.texts(".completion .reward") == ["1", "0"] * 2
    assert page.texts(".advantage") == ["+0.5", "\N{MINUS SIGN}0.5"] * 2
    assert page.texts(".parts") == ["brevity 1"] * 4
    page.press(Keys.LEFT)
    assert page.texts(".prompt")[0] == "prompt 8.0"
    page.find("#slider").send_keys(Keys.HOME)
    assert page.texts("#list .notice") == ["There are no rollouts of step 0 here. The nearest are of step 2."]
    page.find(".event.advice button").click()
    assert page.texts(".prompt")[0] == "prompt 6.0"
    assert page.texts(".value")[1] == "3"
    # Between its margins of 48 and 14 pixels, a chart runs from step 0 to 10.
    width = page.find(".canvas").size["width"]
    page.point_at(".canvas", round(48 + 0.4 * (width - 62) - width / 2)).click().perform()
    assert page.texts(".prompt")[0] == "prompt 4.0"
    assert [3, 3] in page.drawn("xs")
    assert page.drawn("text") == ["fork"]


def test_a_drag_zooms_every_chart_and_chooses_no_step(page, run):
    spans = "[...charts.values()].map(({plot}) => plot.x_range.end - plot.x_range.start)"
    page.open(run)
    page.point_at(".canvas", -40, -40).click_and_hold().move_by_offset(40, 40).move_by_offset(
        40, 40
    ).release().perform()
    first, second = page.run(spans)
    assert first == second < 5
    page.point_at(".canvas").double_click().perform()
    assert min(page.run(spans)) > 10
    assert page.texts(".prompt")[0] == "prompt 10.0"


def test_search_and_filters_cover_all_steps(page, run):
    page.open(run, step=2)
    page.find("#search").send_keys("wait (AH")
    assert page.texts(".prompt") == ["prompt 8.0", "prompt 8.1", "prompt 10.0", "prompt 10.1"]
    assert page.texts("#count") == ["4 of 20 completions, in 2 steps"]
    ends = "[...CSS.highlights.get('found')].map((r) => [r.startContainer.data, r.endContainer.data, r.endOffset])"
    assert page.run(ends) == [["Wa", "h)", 1]] * 4
    page.find("#min").send_keys("0.5")
    assert page.texts(".nothing") == ["No completion matches."]
    Select(page.find("#by")).select_by_visible_text("rewards/brevity")
    page.find("#max").send_keys("0.9")
    assert page.texts(".prompt") == ["prompt 8.0", "prompt 8.1"]
    page.open(run, outcome="correct")
    assert page.texts(".completion .text") == ["yes"] * 10


def test_the_address_holds_the_run_the_step_and_the_metrics(page, tmp_path):
    def run(lr, seed):
        return {"final": lr + seed / 10, "rollouts": [completion(n, tokens=[f"{lr} {seed} {n}"]) for n in (3, 7)]}

    sweep = write_sweep(tmp_path / "sweep", [0.1, 0.4, 0.9], 3, lambda lr, seed: None if lr == 0.9 else run(lr, seed))
    page.open(sweep, run="lr=0.1-seed=2", step=3, metric="reward")
    assert (page.texts(".completion .text"), page.texts("figure h2")) == (["0.1 2 3"], ["training reward"])
    # Two bands, whose upper ends are 10 (0.2 + 0.248) and 10 (0.5 + 0.248).
    assert sorted(max(band) for band in page.drawn("ys")[:2]) == pytest.approx([4.484, 7.484], abs=1e-3)
    page.find("#lines tr:nth-child(2) .line").click()
    page.find("#later").click()
    Select(page.find("#add-metric")).select_by_visible_text("eval/pass@1")
    assert page.texts(".completion .text") == ["0.4 2 7"]
    WebDriverWait(page.chromium, 20, 0.05).until(lambda chromium: "eval" in chromium.current_url)
    place = parse_qs(urlsplit(page.chromium.current_url).fragment)
    assert (place["run"], place["step"], place["metric"]) == (["lr=0.4-seed=2"], ["7"], ["reward", "eval/pass@1"])
    page.press("]")
    assert page.texts(".nothing") == ["This run has not started."]
    page.find("[data-tab=options]").click()
    assert page.texts("h3:first-child + .options tr > :last-child") == ["lr", "0.1", "0.4", "0.9"]


def test_less_likely_tokens_are_darker_and_a_long_completion_unfolds(page, tmp_path):
    row = completion(1, tokens=["a", "b", "c", *["."] * 997], logprobs=[0.0, math.log(0.5), -9.0, *[0.0] * 997])
    page.open(write_run(tmp_path / "run", 1, rollouts=[row]))
    colours = page.run("[...document.querySelectorAll('.token')].map((x) => getComputedStyle(x).backgroundColor)")
    sure, even, unlikely = (float(re.findall(r"[\d.]+", colour)[3]) for colour in colours[:3])
    assert 0 == sure < even < unlikely
    page.point_at(".token:nth-child(2)").perform()
    assert "probability 0.5, log-probability \N{MINUS SIGN}0.693" in page.texts("#tip")[0]
    assert len(colours) < 1000
    page.find(".fold").click()
    assert page.texts(".completion .text") == [row["completion"]]


def test_turns_and_tool_calls_read_as_a_conversation(page, tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": "2"}}}
    messages = [
        {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": "3"},
        {"role": "assistant", "content": "three"},
    ]
    tokens, logprobs = ["hm", "CALL", "<tool>", "3", "thr", "ee"], [-1, -1, None, None, -1, -1]
    row = completion(
        1, tokens=tokens, logprobs=logprobs, messages=messages, prompt=[{"role": "user", "content": "1+2"}]
    )
    page.open(write_run(tmp_path / "run", 1, rollouts=[row]))
    assert page.texts(".who") == ["user", "model", "calls", "add", "model"]
    assert page.texts(".said") == ["1+2", "hmCALL", 'add(a=1, b="2")', "3", "three"]
    assert page.texts(".token") == ["hm", "CALL", "thr", "ee"]
    Select(page.find("#shade")).select_by_value("none")
    assert page.texts(".thought") == ["hm"]


def test_a_held_out_prompt_is_followed_through_training(page, tmp_path):
    samples = [
        {"step": step, "prompt": prompt, "completion": f"{prompt}{step}", "correct": step > 0, "rewards": {"r": step}}
        for step in (0, 5, 10)
        for prompt in "ab"
    ]
    page.open(write_run(tmp_path / "run", samples=samples), step=5)
    page.find(".held:nth-child(2)").click()
    assert page.texts(".sample .text") == ["b0", "b5", "b10"]
    assert page.texts(".sample .verdict") == ["✗", "✓", "✓"]
    assert page.texts(".sample.chosen .parts") == ["r 5"]


def test_text_stays_text_wherever_it_comes_from(page, tmp_path):
    text, name = f"{MARKUP}\ud800", MARKUP.replace("/", "")
    messages = [{"role": "tool", "name": text, "content": text}]
    rows = [
        completion(1, tokens=[text], reward=math.nan, prompt=text, logprobs=[-math.inf], **{f"rewards/{text}": 2}),
        completion(1, tokens=[], reward=None, messages=messages),
    ]
    common = {"rollouts": rows, "samples": [{"step": 0, "prompt": text, "completion": text, "rewards": {text: 1}}]}
    common |= {
        "metrics": {text: 1, "__proto__": 2, "gap": math.nan},
        "summary": {"advice": [{"step": 1, "text": text}]},
    }
    write_run(tmp_path / name / f"{name}1", 1, task=MARKUP, **common)
    write_run(tmp_path / name / f"{name}2", 1, task="other", **common)
    page.open(tmp_path / name, metric=[f"{MARKUP}\ufffd", "__proto__"])
    elements = "document.querySelectorAll('img, script, b b').length"

    assert (page.texts("h1"), page.texts("figure h2")) == ([name], [text, "__proto__"])
    assert page.texts(".line") == [f"{name}1", f"{name}2"]
    assert page.texts("#list .text, .who") == [text] * 4
    assert (page.texts(".reward"), page.texts(".parts")) == (["\N{EN DASH}"] * 2, [f"{text} 2"])
    assert page.texts(".event")[0].endswith(text)
    page.point_at(".canvas").perform()
    assert page.texts("#tip td:first-child") == [f"{name}1", f"{name}2"]
    assert page.run(elements) == 3  # The page's own scripts.
    for tab, selector, shown in (("held-out", ".sample .text", text), ("options", ".options td", MARKUP)):
        page.find(f"[data-tab={tab}]").click()
        assert page.texts(selector)[0] == shown
        assert page.run(elements) == 3


def test_the_page_says_what_it_lacks_and_shows_long_lists_in_parts(page, tmp_path, monkeypatch):
    monkeypatch.setitem(completions.MAX_BYTES, "rollouts.jsonl", 700)
    rows = [completion(step) for step in range(1, 11) for _ in range(100)]
    page.open(write_run(tmp_path / "run", rollouts=rows))
    assert re.search("holds the rollouts of [12] of the 10 logged steps", page.texts("#list .notice")[0])
    assert page.texts(".more") == [f"Show more: {100 - len(page.texts('.completion'))} completions left"]
    page.find(".more").click()
    assert (len(page.texts(".completion")), page.texts(".more")) == (100, [])


def test_every_kind_of_run_from_the_first_release_opens(page, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "stored" / "version-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    page.open(tmp_path, tab="held-out", metric="loss")
    samples = {}
    for _ in range(5):
        samples[page.texts("#chosen")[0]] = len(page.texts(".sample"))
        assert page.texts(".value") != ["\N{EN DASH}"]
        page.press("]")
    assert samples == {"dpo": 2, "dqn": 0, "ppo": 2, "reward-model": 2, "sft": 2}
    page.open(tmp_path / "dqn", tab="rollouts")
    assert page.texts("figure h2")[:2] == ["held-out return", "return"]
    assert "logged no rollouts" in page.texts(".nothing")[0]


def test_a_sweep_that_has_not_started_opens(page, tmp_path):
    page.open(write_sweep(tmp_path / "sweep", [0.1, 0.2], 1, lambda *_: None))
    assert page.texts("#small-print") == ["Nothing has been measured yet."]


def test_a_real_runs_episodes_are_shown_turn_by_turn(page, tmp_path):
    small = {"layers": 1, "width": 32, "heads": 2, "prompts_per_step": 2, "group_size": 2, "eval_prompts": 2}
    rlx.train("grpo", task="key-door", steps=1, warm_start_steps=0, out=tmp_path / "run", **small)
    rows = [json.loads(line) for line in (tmp_path / "run" / "rollouts.jsonl").read_text().splitlines()]
    page.open(tmp_path / "run")
    assert len(page.texts(".completion .turn")) == sum(len(row["messages"]) for row in rows)
    assert len(page.texts(".turn.model .token")) == sum(row["length"] for row in rows)
