// Show what a model read and wrote: plain text, shaded tokens, and conversations.

const FOLD = { above: 400, head: 220, tail: 100 }; // In tokens. The answer is usually at the end.
const DARKEST_NATS = 5;
const BRIEF_TURN = 16; // In characters.

// A class for each shade is much quicker than a style on each token.
const SHADES = 20;
const shadeRules = ["warm", "cool"].flatMap((hue) =>
  Array.from({ length: SHADES + 1 }, (_, level) => {
    return `.${hue}-${level} { background: rgb(var(--${hue}) / calc(var(--darkest) * ${level / SHADES})) }`;
  }),
);
document.head.append(el("style", {}, shadeRules));

const asText = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));
const isConversation = (value) => Array.isArray(value) && value.length > 0 && value.every((message) => message?.role);

/** Spell out control characters, which a browser would hide. */
const visible = (text) => text.replace(/[\0-\b\v-\x1f]/g, (c) => `\\x${c.charCodeAt(0).toString(16).padStart(2, "0")}`);

function plain(value, classes = "") {
  const text = visible(asText(value));
  return text ? el(`div.text${classes}`, {}, text) : el("div.text.empty", {}, "empty");
}

function callText(call) {
  const { name, arguments: given } = call.function ?? call;
  const pairs = given && typeof given === "object" && Object.entries(given);
  return `${name}(${pairs ? pairs.map(([key, value]) => `${key}=${JSON.stringify(value)}`).join(", ") : asText(given)})`;
}

/** Return all the words of a text or a conversation, as they are shown. */
function wordsOf(value) {
  if (!isConversation(value)) return asText(value ?? "");
  const parts = value.flatMap((m) => [m.reasoning_content, m.content, ...(m.tool_calls ?? []).map(callText)]);
  return parts.filter(Boolean).map(asText).join("\n");
}

function token(row, at) {
  const span = document.createElement("span");
  const logprob = row.logprobs[at];
  span.textContent = visible(row.tokens[at]);
  span.className = logprob == null ? "given" : row.tokens[at][0] === "\n" ? "token break" : "token";
  if (/^<\|.+\|>$/.test(row.tokens[at])) span.classList.add("special");
  span.source = [row, at];
  if (logprob == null || state.shade === "none") return span;
  const advantage = row.advantages?.[at] ?? row.advantage ?? 0;
  const [hue, strength] =
    state.shade === "advantage"
      ? [advantage < 0 ? "warm" : "cool", Math.abs(advantage) / 2]
      : ["warm", Math.sqrt(Math.max(0, -logprob / 1000) / DARKEST_NATS)];
  span.className += ` ${hue}-${Math.round(SHADES * Math.min(1, strength))}`;
  return span;
}

/** Show a row's tokens from `start` up to `end`. The middle of a long text waits behind a button. */
function tokens(row, start = 0, end = row.tokens.length) {
  const spans = (from, to) => Array.from({ length: to - from }, (_, at) => token(row, from + at));
  if (end - start <= FOLD.above || state.search) return el("div.text", {}, spans(start, end));
  const [from, to] = [start + FOLD.head, end - FOLD.tail];
  const unfold = el("button.fold", {}, `… show ${counted(to - from, "more token")} …`);
  unfold.onclick = () => unfold.replaceWith(el("span", {}, spans(from, to)));
  return el("div.text", {}, spans(start, from), unfold, spans(to, end));
}

function describeToken(event) {
  if (!event.target.source) return tip(event);
  const [row, at] = event.target.source;
  const nats = row.logprobs[at] / 1000;
  const about = `probability ${number(Math.exp(nats))}, log-probability ${number(nats)}`;
  tip(
    event,
    el("code", {}, row.tokens[at] ? JSON.stringify(row.tokens[at]) : "part of a character"),
    el("div", {}, row.logprobs[at] == null ? "not sampled by the model" : about),
    row.advantages && row.logprobs[at] != null && el("div", {}, `advantage ${number(row.advantages[at], true)}`),
  );
}

/** Return the start and the end of each stretch of tokens that the model sampled. */
function turnsOf(row) {
  const turns = [];
  row.logprobs.forEach((logprob, at) => {
    if (logprob == null) return;
    if (turns.at(-1)?.[1] === at) turns.at(-1)[1]++;
    else turns.push([at, at + 1]);
  });
  return turns;
}

/** Show messages in turn. `sampled` gives the model's own tokens, in place of the content that was parsed from them. */
function conversation(messages, sampled = null) {
  const turn = (kind, who, ...body) => el(`div.turn.${kind}`, {}, el("span.who", {}, who), el("div.said", {}, body));
  const turns = messages.map((message) => {
    if (message.role !== "assistant") {
      const who = message.role === "tool" ? (message.name ?? "tool") : message.role;
      return turn(message.role === "tool" ? "tool" : "other", asText(who), plain(message.content ?? ""));
    }
    const calls = (message.tool_calls ?? []).map((call) => turn("call", "calls", plain(callText(call))));
    const thought = message.reasoning_content && plain(message.reasoning_content, ".thought");
    const said = (message.content || !calls.length) && plain(message.content ?? "");
    const body = sampled ? [sampled.shift()] : [thought, said].filter(Boolean);
    return [body.length > 0 && turn("model", "model", body), calls];
  });
  // A game of many one-word moves is read along the line, or a single episode would fill the screen.
  const isBrief = messages.length > 4 && messages.every((m) => !m.tool_calls && wordsOf([m]).length <= BRIEF_TURN);
  return el(`div.conversation${isBrief ? ".brief" : ""}`, {}, turns);
}

const textOrMessages = (value) => (isConversation(value) ? conversation(value) : plain(value ?? ""));

function completionBody(row) {
  const hasTokens = row.tokens?.length > 0;
  if (!isConversation(row.messages)) return hasTokens ? tokens(row) : textOrMessages(row.completion);
  if (!hasTokens || state.shade === "none") return conversation(row.messages);
  const turns = turnsOf(row);
  // After an empty reply, two turns' tokens run together. They are then shown whole, under the conversation.
  const isAligned = turns.length === row.messages.filter((message) => message.role === "assistant").length;
  if (!isAligned) return [conversation(row.messages), tokens(row)];
  return conversation(
    row.messages,
    turns.map(([start, end]) => tokens(row, start, end)),
  );
}

const searchPattern = (flags) => new RegExp(state.search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), flags);

/** Mark what was searched for. A match may run across several tokens. */
function highlight(root) {
  const marks = new Highlight();
  for (const block of state.search ? root.querySelectorAll(".text:not(.empty)") : []) {
    const walker = document.createTreeWalker(block, NodeFilter.SHOW_TEXT);
    let [node, before] = [walker.nextNode(), 0];
    const locate = (offset) => {
      while (offset > before + node.length) [before, node] = [before + node.length, walker.nextNode()];
      return [node, offset - before];
    };
    for (const match of block.textContent.matchAll(searchPattern("gi"))) {
      const [[startContainer, startOffset], [endContainer, endOffset]] = [0, match[0].length].map((length) =>
        locate(match.index + length),
      );
      marks.add(new StaticRange({ startContainer, startOffset, endContainer, endOffset }));
    }
  }
  CSS.highlights.set("found", marks);
}

function verdict(correct) {
  if (correct == null) return el("span.verdict", { title: "not judged" }, "·");
  return correct
    ? el("span.verdict.right", { title: "correct" }, "✓")
    : el("span.verdict.wrong", { title: "wrong" }, "✗");
}

const figure = (name, value) => el("span.figure", {}, el("span.name", {}, name), " ", el("b", {}, number(value)));
