"""`rlx.export`: a run's model as a folder that `transformers` loads, or its adapter as one that PEFT loads."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import safetensors

from rlx.config import user_code
from rlx.config.schema import parse
from rlx.errors import UserError, explaining
from rlx.generation.options import Generation, GenerationOptions
from rlx.io.console import Display
from rlx.models.architecture import SIZES
from rlx.models.chat import with_tools
from rlx.models.hf.export import write_adapter, write_model
from rlx.models.network import Network
from rlx.parallel.memory import IN_EXPORT, explaining_out_of_memory
from rlx.runs.saved import SavedRun, find_run, open_run

_BASE, _CARD = "base", "README.md"


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    checkpoint: int | str | None = None,
    adapter: bool = False,
) -> Path:
    """Write a run's model to `out`, a new or empty folder, and return that folder.

    `checkpoint` is "last", "best" or a step, and an unfinished run needs it.
    With `adapter`, a LoRA run's adapter is written unmerged.
    """
    saved = open_run(run).require_policy()
    if saved.folder.read_model().get("family") == "own":
        raise UserError(
            f"{saved} trained a module of your own, which transformers cannot load: use rlx.load(RUN).params"
        )
    if "://" in os.fspath(out):
        raise UserError(f"an export goes to a local folder, not to {os.fspath(out)}")
    out = Path(out).expanduser()
    if adapter and saved.lora is None:
        raise UserError(f"{saved} was trained without --lora-rank, so it has no adapter: leave out --adapter")
    folder, model = out.resolve(), saved.model(step := saved.step(checkpoint))
    generation = Generation.resolve(parse(GenerationOptions, saved.options), model)
    used_tools = saved.summary.get("data", {}).get("tools", ())
    if used_tools or model.is_built_in:  # So that transformers renders what was trained on.
        template = with_tools(model.tokenizer.template) if used_tools else model.tokenizer.template
        model = dataclasses.replace(model, tokenizer=dataclasses.replace(model.tokenizer, chat_template=template))

    with explaining_out_of_memory(IN_EXPORT), _whole_or_nothing(folder) as draft:
        if adapter and (lora := saved.lora):
            network, base = Network(model.architecture, lora=lora), _published_base(saved)
            if base is None:
                write_model(draft / _BASE, model, saved.checkpoints.restore_frozen("base", network.weight_shapes.base))
            # Absolute, since PEFT looks for a relative path from the working directory and not from the adapter.
            params = saved.checkpoints.restore_params(step, network.shapes)
            write_adapter(draft, model, lora, params, base or str(folder / _BASE))
        else:
            write_model(draft, model, model.params(seed=0))
        (draft / _CARD).write_text(model_card(generation, adapter, step, used_tools), encoding="utf-8")
    Display().note(f"These are the weights of step {step}.")
    if habits := _prompting_habits(generation):
        Display().note(f"The run used {', '.join(habits)}. {out / _CARD} shows how to prompt the export likewise.")
    return out


def _published_base(run: SavedRun) -> str | None:
    """Name the Hugging Face id or the model folder that holds the base of a run's adapter, if one does."""
    model = run.options["model"]
    is_published = model not in SIZES and not find_run(model) and (Path(model).exists() or model[0] != "/")
    return model if is_published and not model.startswith(user_code.OBJECT) else None


def _prompting_habits(generation: Generation) -> list[str]:
    """List what `transformers` would not do by itself."""
    form = generation.form
    used = {
        "a system prompt": form.system_prompt,
        "a prompt template": form.template,
        "variables of the chat template": form.chat and form.variables,
        "stop strings": generation.stopping.strings,
        "plain prompts without the chat template": generation.model.tokenizer.is_chat_model and not form.chat,
    }
    return [name for name, value in used.items() if value]


@contextlib.contextmanager
def _whole_or_nothing(folder: Path) -> Iterator[Path]:
    """Yield a draft folder, whose files become the folder's if the block ends well."""
    with explaining(f"cannot write {folder}", OSError, safetensors.SafetensorError):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} already exists and is not an empty folder: give a new one")
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        with tempfile.TemporaryDirectory(".draft", ".export-", nearest) as scratch:
            draft = Path(scratch, "export")
            draft.mkdir()
            yield draft
            if nearest == folder:  # It may be a mount or a shell's working directory, so it is not replaced.
                for entry in list(draft.iterdir()):
                    entry.rename(folder / entry.name)
            else:
                folder.parent.mkdir(parents=True, exist_ok=True)
                draft.rename(folder)


def model_card(generation: Generation, is_adapter: bool, step: int, tools: Sequence[str]) -> str:
    kind, loader = ("LoRA adapter", "AutoPeftModelForCausalLM") if is_adapter else ("model", "AutoModelForCausalLM")
    code = [
        *([f"from peft import {loader}"] if is_adapter else []),
        "from transformers import " + ("AutoTokenizer" if is_adapter else f"{loader}, AutoTokenizer"),
        "",
        "folder = '.'",
        "tokenizer = AutoTokenizer.from_pretrained(folder)",
        f"model = {loader}.from_pretrained(folder, dtype='float32')",
        "",
        *_prompting(generation, tools),
        *_generating(generation),
        "print(tokenizer.decode(output[0, inputs['input_ids'].shape[1] :], skip_special_tokens=True))",
    ]
    opening = [
        f"# A {kind} trained with rlx",
        "",
        f"It has the weights of step {step}. This prompts it as it was prompted in training.",
        "",
    ]
    return "\n".join([*opening, "```python", *code, "```", ""])


def _prompting(generation: Generation, tools: Sequence[str]) -> list[str]:
    form = generation.form
    lines = ["prompt = 'Your prompt'"]
    if form.template is not None:
        lines.append(f"prompt = {form.template!r}.replace('{{prompt}}', prompt)  # Likewise for any other column.")
    if not (form.chat or tools):
        before = "" if form.system_prompt is None else repr(form.system_prompt + "\n\n") + " + "
        return [*lines, f"inputs = tokenizer({before}prompt, return_tensors='pt')"]
    system = "" if form.system_prompt is None else f"{{'role': 'system', 'content': {form.system_prompt!r}}}, "
    return [
        *lines,
        f"messages = [{system}{{'role': 'user', 'content': prompt}}]",
        "inputs = tokenizer.apply_chat_template(",
        "    messages, add_generation_prompt=True, return_dict=True, return_tensors='pt',",
        *([f"    tools=[{', '.join(tools)}],  # Define or import these first."] if tools else []),
        *([f"    **{form.variables!r},"] if form.variables else []),
        ")",
    ]


def _generating(generation: Generation) -> list[str]:
    # An adapter's base brings its own generation_config.json, so nothing is left to that file.
    settings = [f"max_new_tokens={generation.decoding.max_new_tokens}", "do_sample=False", "repetition_penalty=1.0"]
    if end_ids := generation.model.tokenizer.end_ids:
        settings.append(f"eos_token_id={list(end_ids)}")
    if strings := generation.stopping.strings:
        settings += [f"stop_strings={list(strings)!r}", "tokenizer=tokenizer"]
    return ["output = model.generate(", "    **inputs,", *(f"    {setting}," for setting in settings), ")"]
