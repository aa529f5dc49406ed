"""Create and style figures, with no display and no pyplot. matplotlib's global settings stay the user's."""

import io
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Names are the user's, and a dollar sign in one is no formula.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
GREY = "#b0b0b0"
# Publishers refuse the default, Type 3 fonts, and no keyword of savefig's can ask for TrueType.
_TRUETYPE: Any = {"pdf.fonttype": 42, "ps.fonttype": 42}

# Okabe and Ito's colours for colour-blind readers, but for their yellow, which is lost on white.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#56b4e9", "#cc79a7", "#000000")
_MARKERS = "os^DvPh*"
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (9, 2)), (0, (4, 1.2, 1, 1.2, 1, 1.2)))

_METRICS = {
    "centering/outside_ratio": "share of tokens masked or clipped",
    "cispo_clip_ratio": "share of tokens capped",
    "clip_ratio/high_mean": "share of tokens clipped above",
    "clip_ratio/low_mean": "share of tokens clipped below",
    "clip_ratio/region_mean": "share of tokens clipped",
    "completions/clipped_ratio": "share of completions cut off",
    "completions/mean_length": "completion length (tokens)",
    "completions/mean_right_length": "length of a right answer (tokens)",
    "completions/mean_wrong_length": "length of a wrong answer (tokens)",
    "correction/mean_weight": "mean importance weight",
    "correction/outside_ratio": "share of importance weights cut or masked",
    "cov/mean": "covariance of advantage and log-probability",
    "cov/picked_ratio": "share of tokens picked by covariance",
    "critic/explained_variance": "variance explained by the critic",
    "critic/loss": "critic's loss",
    "diversity/coverage": "coverage of the right answers",
    "diversity/distance": "edit distance between right answers",
    "diversity/distinct": "distinct right answers",
    "entropy": "entropy (nats a token)",
    "episodes/cut_turn_ratio": "share of episodes with a turn cut off",
    "episodes/mean_turns": "turns in an episode",
    "episodes/out_of_tokens_ratio": "share of episodes cut off",
    "experts/changed_ratio": "share of a token's experts that changed",
    "experts/changed_token_ratio": "share of tokens whose experts changed",
    "experts/idle_ratio": "share of experts that are idle",
    "experts/max_load": "busiest expert's load, over an even one",
    "frac_reward_zero_std": "share of groups that are tied",
    "gae/lambda": "GAE's lambda",
    "grad_norm": "gradient norm",
    "greedy_accuracy": "greedy accuracy",
    "hindsight/ratio_spread": "hindsight ratio's distance from 1",
    "hsc/bonus": "novelty bonus",
    "hsc/novelty": "novelty of right answers",
    "hsc/novelty_std": "standard deviation of novelty",
    "kl": "KL from the reference (nats a token)",
    "kl_coef": "KL coefficient",
    "learning_rate": "learning rate",
    "library/occupancy": "share of the library that is filled",
    "library/prompts": "prompts in the library",
    "library/size": "answers in the library",
    "logps/chosen": "log-probability of the chosen answer",
    "logps/rejected": "log-probability of the rejected answer",
    "mean_token_accuracy": "token accuracy",
    "overlong_penalty": "length penalty",
    "ratio/sequence_spread": "size of a sequence's log-ratio",
    "ratio/token_spread": "size of a token's log-ratio",
    "reward_std": "standard deviation of reward in a group",
    "rewards/margins": "reward margin",
    "sampled_tokens": "sampled tokens a step",
    "sampling/batch_filled": "share of the batch that was filled",
    "sampling/effective_sample_ratio": "effective share of the samples",
    "sampling/kl": "KL from the sampler (nats a token)",
    "sampling/rounds": "batches sampled in a step",
    "sampling/sampling_logp_difference/max": "largest sampler-trainer gap (nats)",
    "sampling/sampling_logp_difference/mean": "sampler-trainer gap (nats)",
    "step_time": "seconds a step",
    "teacher_kl": "KL from the teacher (nats a token)",
}
# These hold a name of the user's, which stays as it was written.
_NAMED = {
    r"rewards/(.+)/mean": "reward {}",
    r"rewards/(.+)/pass_rate": "share that passes {}",
    r"rewards/(.+)/unscored": "share that {} did not score",
    r"gates/(.+)/fired": "share that fails the gate {}",
}
_TRAINING_METRICS = {"reward": "training reward", "correct": "share of training completions that are correct"}
_OPTIONS = {
    "clip_high": "upper clip range",
    "clip_low": "lower clip range",
    "entropy_coef": "entropy coefficient",
    "gamma": "discount",
    "kl_coef": "KL coefficient",
    "lam": "GAE's lambda",
    "lr": "learning rate",
    "warm_start_lr": "warm start's learning rate",
}


class PaperFigure(Figure):
    def savefig(self, *args: Any, **keywords: Any) -> None:
        with matplotlib.rc_context(_TRUETYPE):
            super().savefig(*args, **keywords)

    def _repr_png_(self) -> bytes:
        return image(self)


class NotebookAxes(Axes):
    def _repr_png_(self) -> bytes:
        return image(self.figure)


def panels(count: int, columns: int, width: float, height: float) -> list[Axes]:
    """Return the axes of a new figure, which has `width` by `height` inches for each."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = PaperFigure(figsize=(width * columns, height * rows), layout="constrained")
    return [figure.add_subplot(rows, columns, place + 1, axes_class=NotebookAxes) for place in range(count)]


def image(figure: Any, kind: str = "png", dpi: int = 110) -> bytes:
    """Render the whole figure as a file's bytes. `figure` may be the user's own, or a subfigure of it."""
    content = io.BytesIO()
    with matplotlib.rc_context(_TRUETYPE):
        figure.figure.savefig(content, format=kind, dpi=dpi)
    return content.getvalue()


def as_text(text: str, width: int | None = None, **wrapping: Any) -> str:
    """Spell out control characters, and wrap at `width`. matplotlib would send them to the terminal in a warning."""
    text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)
    return text if width is None else textwrap.fill(text, width, **wrapping)


def metric_words(column: str) -> str:
    """Describe a column of the metrics. One that rlx does not know keeps its name."""
    name = column.removeprefix("eval/")
    named = (words.format(found[1]) for pattern, words in _NAMED.items() if (found := re.fullmatch(pattern, name)))
    words = next(named, _METRICS.get(name, name))
    return _TRAINING_METRICS.get(name, words) if name == column else f"held-out {words}"


def option_words(option: str) -> str:
    return _OPTIONS.get(option, option.replace("_", " "))


def look(index: int, dashes: int | None = None) -> dict[str, Any]:
    """Return a line's matplotlib keywords. Dashes and markers repeat what the colour says, for print in grey."""
    return {
        "color": COLOURS[index % len(COLOURS)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": _DASHES[(index if dashes is None else dashes) % len(_DASHES)],
        "linewidth": 1.5,
        "markersize": 4.5,
    }


def looks(settings: Sequence[Mapping[str, str]], first: int = 0) -> list[dict[str, Any]]:
    """Style each line. Where lines outnumber colours, one option sets colour and marker, and the others the dashes."""
    if len(settings) > len(COLOURS):
        options = dict.fromkeys(option for setting in settings for option in setting)
        for option in sorted(options, key=lambda option: -len({setting.get(option) for setting in settings})):
            colours = _numbered([setting.get(option) for setting in settings])
            dashes = _numbered([tuple(v for k, v in setting.items() if k != option) for setting in settings])
            pairs = list(zip(colours, dashes, strict=True))
            if max(colours) < len(COLOURS) and max(dashes) < len(_DASHES) and len(set(pairs)) == len(pairs):
                return [look(*pair) for pair in pairs]
    return [look(first + index) for index in range(len(settings))]


def label_axes(axes: Any, x: str, y: str, grid: bool = True) -> None:
    axes.set_xlabel(as_text(x), **PLAIN)
    axes.set_ylabel(as_text(y), **PLAIN)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(**{"alpha": 0.25} if grid else {"visible": False})
    axes.set_axisbelow(True)


def add_level(axes: Any, level: float, name: str, colour: str = "#555555") -> None:
    """Draw a thin level line to compare curves with, and write its name at its right end."""
    axes.axhline(level, color=colour, linewidth=0.8, linestyle=":", gid="level", zorder=1.4)
    place = {"xycoords": axes.get_yaxis_transform(), "xytext": (-2, 2), "textcoords": "offset points"}
    axes.annotate(name, (1, level), ha="right", fontsize="small", color=colour, gid="level", **place)


def add_legend(axes: Any, handles: Sequence[Any], names: Sequence[str], beside: bool = False) -> Any:
    place = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "borderaxespad": 0} if beside else {"loc": "best"}
    # The names are put in afterwards, since matplotlib 3.9 drops those that begin with an underscore.
    legend = axes.legend(handles, ["-"] * len(names), frameon=False, fontsize="small", handlelength=3.2, **place)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=as_text(name, 64, break_on_hyphens=False), **PLAIN)
    return legend


def add_note(axes: Any, sentences: Sequence[str]) -> None:
    """Put small print under the x axis, in place of any that an earlier call left."""
    for text in [text for text in axes.texts if text.get_gid() == "note"]:
        text.remove()
    inches = axes.get_position().width * axes.figure.bbox.width / axes.figure.dpi
    place = {"xycoords": axes.xaxis.label, "xytext": (0, -5), "textcoords": "offset points", "ha": "center"}
    note = as_text(" ".join(sentences), max(30, int(19 * inches)))
    axes.annotate(note, (0.5, 0), va="top", fontsize=7.5, color="#444444", gid="note", **place, **PLAIN)


def _numbered(values: Sequence[Any]) -> list[int]:
    order = list(dict.fromkeys(values))
    return [order.index(value) for value in values]
