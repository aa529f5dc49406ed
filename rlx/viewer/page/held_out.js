// Follow a held-out prompt through training: what the model wrote for it at each evaluation.

const MOST_MARKS = 24;
const MOST_SAMPLES = 200;
const NOT_FIELDS = ["step", "set", "prompt", "correct", "messages"];

/** Collect each prompt's samples. A prompt can come twice in one evaluation, as two pairs of answers can share it. */
function histories(evaluations) {
  const found = new Map();
  for (const samples of evaluations) {
    for (const [prompt, same] of Map.groupBy(samples, (sample) => JSON.stringify([sample.set, sample.prompt]))) {
      same.forEach((sample, repeat) => {
        if (!found.has(prompt + repeat)) found.set(prompt + repeat, []);
        found.get(prompt + repeat).push(sample);
      });
    }
  }
  return [...found.values()];
}

/** Show a sample's texts and numbers, whichever it has: a completion and its rewards, or ranked answers and scores. */
function sampleBody(sample) {
  const [texts, figures] = [[], []];
  const add = (name, value) => {
    if (value === null || typeof value === "number") figures.push(figure(name, value));
    else if (typeof value !== "object" || isConversation(value)) {
      texts.push(name !== "completion" && el("span.name", {}, name), textOrMessages(value));
    } else if (Array.isArray(value)) value.forEach((each, place) => add(`${name} ${place + 1}`, each));
    else Object.entries(value).forEach(([key, each]) => add(key, each));
  };
  for (const [name, value] of Object.entries(sample)) {
    if (!NOT_FIELDS.includes(name)) add(name, name === "completion" ? (sample.messages ?? value) : value);
  }
  return el("div.body", {}, texts, el("div.parts", {}, figures));
}

function promptButton(samples, place, isChosen) {
  const [{ set, prompt }] = samples;
  const words = wordsOf(isConversation(prompt) ? prompt.slice(-1) : prompt).slice(0, 300);
  const count = Math.min(samples.length, MOST_MARKS);
  const spread = Array.from(
    { length: count },
    (_, at) => samples[Math.round((at * (samples.length - 1)) / (count - 1 || 1))],
  );
  const marks = spread.filter((sample) => "correct" in sample).map((sample) => verdict(sample.correct));
  const button = el("button.held", { onclick: () => choose({ prompt: String(place) }), ariaPressed: isChosen });
  fill(
    button,
    set != null && el("span.tag", {}, set),
    el("span.words", {}, visible(words)),
    el("span.marks", {}, marks),
  );
  return button;
}

/** Show the list, and return the steps that the arrows move among. */
async function showHeldOut() {
  const log = state.run.samples;
  const prompts = histories(await Promise.all(log.packed.map(unpack)));
  if (!prompts.length) {
    fill($("list"), leftOut(log, "held-out samples") ?? el("p.nothing", {}, "This run has no held-out samples."));
    return [];
  }
  const samples = prompts[/^\d+$/.test(state.prompt) ? +state.prompt : 0] ?? prompts[0];
  const at = nearest(
    samples.map((sample) => sample.step),
    state.step,
  );
  const first = Math.max(0, Math.min(at - MOST_SAMPLES / 2, samples.length - MOST_SAMPLES));
  const rows = samples.slice(first, first + MOST_SAMPLES).map((sample) => {
    const go = el("button.link", { onclick: () => choose({ step: sample.step }) }, `Step ${sample.step}`);
    return el(
      `div.sample${sample === samples[at] ? ".chosen" : ""}`,
      {},
      verdict(sample.correct),
      go,
      sampleBody(sample),
    );
  });
  fill($("count"), `${counted(prompts.length, "held-out prompt")}, ${counted(log.steps.length, "evaluation")}`);
  fill(
    $("list"),
    leftOut(log, "held-out samples"),
    rows.length < samples.length && notice(`These are the ${rows.length} evaluations around the chosen step.`),
    el(
      "div.prompts",
      {},
      prompts.map((each, place) => promptButton(each, place, each === samples)),
    ),
    el("article.group", {}, el("div.prompt", {}, textOrMessages(samples[0].prompt)), rows),
  );
  return log.steps;
}
