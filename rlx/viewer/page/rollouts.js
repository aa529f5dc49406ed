// Show a step's groups, or the completions of all steps that pass the search and the filters.

const AT_ONCE = { completions: 64, tokens: 12000 };
const MATCH_BARS = 80;
const OUTCOMES = new Map([
  ["correct", (row) => row.correct],
  ["wrong", (row) => row.correct != null && !row.correct],
  ["cut off", (row) => row.truncated],
]);

const rewardNames = (row) => Object.keys(row).filter((name) => name.startsWith("rewards/"));
const isFiltered = () => Boolean(state.search || OUTCOMES.has(state.outcome) || state.min || state.max);

function makeFilter() {
  const { search, outcome, by, min, max } = state;
  const pattern = searchPattern("i");
  const hasWords = (row) => {
    row.words ??= [row.prompt, row.completion, row.tokens?.join(""), row.messages].map(wordsOf).join("\n");
    return pattern.test(row.words);
  };
  const isWithin = (value) => typeof value === "number" && !(min && value < +min) && !(max && value > +max);
  return (row) =>
    (!OUTCOMES.has(outcome) || OUTCOMES.get(outcome)(row)) &&
    (!(min || max) || isWithin(row[by || "reward"])) &&
    (!search || hasWords(row));
}

/** Show an advantage as a bar to the left or the right, on the scale of the largest in its group. */
function advantageBar(row, group) {
  const largest = Math.max(...group.map((other) => Math.abs(other.advantage ?? 0))) || 1;
  const bar = el(`span.${row.advantage < 0 ? "down" : "up"}`);
  bar.style.width = `${(50 * Math.abs(row.advantage ?? 0)) / largest}%`;
  return el("span.advantage", {}, el("b", {}, number(row.advantage, true)), el("span.bar", {}, bar));
}

function completion(row, group) {
  const names = rewardNames(row);
  const isRepeat = names.length === 1 && group.every((other) => other[names[0]] === other.reward);
  const parts = [
    (isRepeat ? [] : names).map((name) => figure(name.slice("rewards/".length), row[name])),
    "shaped_reward" in row ? figure("shaped", row.shaped_reward) : [],
    row.truncated ? el("span.tag.cut", {}, "cut off") : [],
  ].flat();
  return el(
    "div.completion",
    {},
    verdict(row.correct),
    el("b.reward", { title: isRepeat ? names[0] : "" }, number(row.reward)),
    advantageBar(row, group),
    el("div.body", {}, completionBody(row), parts.length > 0 && el("div.parts", {}, parts)),
    el("span.length", {}, number(row.length)),
  );
}

function groupCard({ rows, shown }) {
  const [{ step, group, prompt }] = rows;
  const rewards = rows.map((row) => row.reward).filter((reward) => typeof reward === "number");
  const mean = rewards.length ? rewards.reduce((a, b) => a + b) / rewards.length : null;
  const about = [
    el("button.link", { onclick: () => choose({ step }) }, `Step ${step}, group ${group}`),
    figure("mean reward", mean),
    rewards.length > 1 && new Set(rewards).size === 1 && el("span.tag", { title: "Every reward is the same" }, "tied"),
    shown.length < rows.length && el("span.name", {}, `${shown.length} of ${rows.length} match`),
  ];
  const heads = ["", "reward", "advantage", "completion", "tokens"].map((text) => el("span", {}, text));
  const asked = el("div.prompt", {}, textOrMessages(prompt));
  return el("article.group", {}, el("div.about", {}, about), asked, el("div.heads", {}, heads));
}

/** Add completions to the list, with the best of each group first, until the browser has enough to lay out. */
function addCompletions(queue, from = 0) {
  let [at, room] = [from, AT_ONCE.tokens];
  for (; at < queue.length && at < from + AT_ONCE.completions && room > 0; at++) {
    const { row, group } = queue[at];
    group.card ??= $("list").appendChild(groupCard(group));
    group.card.append(completion(row, group.rows));
    room -= Math.min(row.tokens?.length ?? 0, state.search ? Infinity : FOLD.above);
  }
  const more = el("button.more", {}, `Show more: ${counted(queue.length - at, "completion")} left`);
  more.onclick = () => {
    more.remove();
    addCompletions(queue, at);
  };
  if (at < queue.length) $("list").append(more);
  highlight($("list"));
}

/** Draw the share of completions that match above the slider, to show when the model took up a habit. */
function showMatches(groups) {
  const last = Math.max(1, state.run.last);
  const bins = Map.groupBy(groups, ({ rows }) => Math.round((MATCH_BARS * rows[0].step) / last));
  const total = (some, key) => some.reduce((sum, group) => sum + group[key].length, 0);
  const shares = [...bins].map(([bin, some]) => [bin, total(some, "shown") / total(some, "rows")]);
  const most = Math.max(...shares.map(([, share]) => share));
  const bars = shares
    .filter(([, share]) => share > 0)
    .map(([bin, share]) => {
      const bar = el("span");
      Object.assign(bar.style, { left: `${(100 * bin) / MATCH_BARS}%`, height: `${(100 * share) / most}%` });
      return bar;
    });
  fill($("matches"), bars);
}

function showFilterChoice(row) {
  const names = [
    "reward",
    ...rewardNames(row),
    ...("shaped_reward" in row ? ["shaped_reward"] : []),
    "advantage",
    "length",
  ];
  const options = [...new Set([...names, state.by || "reward"])].map(
    (name) => new Option(name, name === "reward" ? "" : name),
  );
  fill($("by"), options);
  $("by").value = state.by === "reward" ? "" : state.by;
}

function whyNoRollouts(run) {
  if (run.status === "not started") return "This run has not started.";
  return "This run has logged no rollouts. Online RL on a language model logs them, unless --log-rollouts is 0.";
}

/** Show the list, and return the steps that the arrows move among. */
async function showRollouts() {
  const { run, step } = state;
  const log = run.rollouts;
  const at = nearest(log.steps, step);
  if (at < 0) {
    fill($("list"), leftOut(log, "rollouts") ?? el("p.nothing", {}, whyNoRollouts(run)));
    return [];
  }
  const [filtered, passes] = [isFiltered(), makeFilter()];
  // Matches are listed from the chosen step on, and then from the start.
  const pieces = filtered ? [...log.packed.slice(at), ...log.packed.slice(0, at)] : [log.packed[at]];
  const steps = await Promise.all(pieces.map(unpack));
  const bestFirst = (a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE);
  const groups = steps
    .flatMap((rows) => [...Map.groupBy(rows, (row) => row.group).values()])
    .map((rows) => ({ rows, shown: rows.filter(passes).sort(bestFirst) }));
  const queue = groups.flatMap((group) => group.shown.map((row) => ({ row, group })));
  const found = [...new Set(queue.map(({ row }) => row.step))].sort((a, b) => a - b);

  const sampled = +run.options.get("prompts_per_step");
  const share =
    sampled > groups.length ? `${groups.length} of the step's ${sampled} groups` : counted(groups.length, "group");
  const matching = `${queue.length.toLocaleString("en")} of ${counted(steps.flat().length, "completion")}`;
  fill(
    $("count"),
    filtered ? `${matching}, in ${counted(found.length, "step")}` : `${share}, ${counted(queue.length, "completion")}`,
  );
  showFilterChoice(steps[0][0]);
  if (filtered) showMatches(groups);
  fill(
    $("list"),
    leftOut(log, "rollouts"),
    !filtered &&
      log.steps[at] !== step &&
      notice(`There are no rollouts of step ${step} here. The nearest are of step ${log.steps[at]}.`),
    !queue.length && el("p.nothing", {}, "No completion matches."),
  );
  addCompletions(queue);
  return filtered ? found : log.steps;
}
