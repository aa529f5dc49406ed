"""The model that a run trains: the options that it adds, opening it, and what the run records of it."""

import dataclasses
import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rlx.config import user_code
from rlx.config.code_hash import code_hash
from rlx.config.schema import Options, Values, flag, parse, parse_one, plain_values, require_known, schema_with_only
from rlx.data.rows import hash_rows
from rlx.errors import UserError, explaining
from rlx.io.credentials import scrubbed
from rlx.models.architecture import SIZES, Architecture, ShapeOptions, built_in
from rlx.models.hf.files import TEXT_FILES
from rlx.models.own import is_model_file, open_own_model, own_model_schema
from rlx.models.source import ModelSource, find_model
from rlx.runs.checkpoints import Checkpoints
from rlx.runs.folder import MODEL, RunFolder
from rlx.runs.saved import find_run, open_model, open_run
from rlx.training.method import Setup, Shared, tree_hash
from rlx.training.options import ModelOptions, is_model

WEIGHTS = "model that was passed"  # How summary.json names the hash of a Model's weights.
TEACHER = "teacher"


def model_in(values: Values) -> Any:
    """Return the name of the model, or the Model that was passed."""
    return parse_one(ModelOptions, "model", values.get("model", "tiny"))


def model_schema(model: Any, taken: Collection[str] = ()) -> type[Options]:
    """Return the options that the model adds. A transformer leaves a name that is `taken` to the task or algorithm."""
    if is_model_file(model):
        return own_model_schema(model, taken)
    if not is_model(model) and model.startswith(user_code.OBJECT):
        raise UserError("the model was passed as a Python object: pass it again, as rlx.train(model=...)")
    return schema_with_only(ShapeOptions, *(name for name in ShapeOptions.model_fields if name not in taken))


def step_to_start_from(model: Any, values: Values, saved: Values | None) -> int | None:
    """Resolve --checkpoint to a step. A run that resumes has `saved` it, and its model may be gone."""
    checkpoint = parse_one(ModelOptions, "checkpoint", values.get("checkpoint"))
    if saved is not None:
        return checkpoint if isinstance(checkpoint, int) else saved.get("checkpoint")
    if run := find_run(model):
        return run.step(checkpoint)
    if checkpoint is not None:
        raise UserError("--checkpoint needs a run folder as --model")
    return None


def files_hash(model: Any, step: int | None) -> str | None:
    """Hash the folder or the checkpoint that the weights come from. None for other models, and where it is gone."""
    if is_model(model) or model in SIZES:
        return None
    if step is not None:
        return Checkpoints(RunFolder(model)).identity(step)
    folder, digest = Path(model).expanduser(), hashlib.sha256()
    weights = sorted(folder.glob("*.safetensors"))
    for path in filter(Path.is_file, (*weights, *(folder / name for name in TEXT_FILES))):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest() if weights else None


def open_for_run(
    model: Any, chosen: Options, resumed: RunFolder | None, shared: Shared, step: int | None = None
) -> ModelSource:
    """Open the model in the shape that is `chosen`. Only random weights can take another shape than they have."""
    given = {name: x for name, x in chosen if name in chosen.model_fields_set}
    if resumed is None and is_model_file(model):
        return shared.once(open_own_model, model, given)
    if resumed is None and not is_model(model) and model in SIZES:
        return shared.once(_built_in, model, given)
    source = shared.once(_source, model, step) if is_model(model) or resumed is None else None
    if resumed is not None:
        # Its weights come from its own checkpoint, so any run with the same model.json can stand for it.
        module = getattr(source.architecture, "module", None) if source and "file" not in resumed.read_model() else None
        source = shared.by_key((resumed.read(MODEL), module), lambda: open_run(resumed.path).model("last", module))
    assert source is not None
    if resumed is None or not is_model_file(model):  # Else the run's config.yaml has them, and is compared.
        shape = source.architecture.to_dict()
        shape = shape.get("options", shape)
        for name in (name for name in given if given[name] != shape.get(name)):
            has = f"its {name} is {shape[name]}" if name in shape else "it has no such option"
            raise UserError(f"{flag(name)} {given[name]} cannot reshape a model that has weights, and {has}")
    return source


def open_in_shape(name: str, checkpoint: int | str | None, module: Any, values: Values) -> ModelSource:
    """Open a model by name, with `values` for the options that it adds."""
    if not values:
        return open_model(name, checkpoint, module)
    if checkpoint is not None or module is not None:
        raise UserError(f"{flag(min(values))} cannot reshape a run's model")
    require_known(values, schema := model_schema(name))
    return open_for_run(name, parse(schema, values), None, Shared())


def open_teacher(name: str) -> ModelSource:
    with explaining("--teacher", UserError):
        return run.require_policy().model() if (run := find_run(name)) else open_model(name)


def with_model(setup: Setup, model: Any, source: ModelSource, chosen: Options, shared: Shared) -> Setup:
    """Add the model's keywords to config.yaml, and what tells it from others to the hashes."""
    architecture, options, code = source.architecture, {}, {}
    if is_model_file(model):
        options = differing = plain_values(chosen)
    else:
        size = None if is_model(model) else SIZES.get(model)
        options = chosen.model_dump(exclude_none=True) if size else {}
        differing = {name: x for name, x in options.items() if x != getattr(size, name)}
    if not isinstance(architecture, Architecture):
        code["model"] = code_hash(architecture.origin.get("file", architecture.module), {})
    if is_model(model):
        code[WEIGHTS] = shared.once(_weights_hash, model, shared)
    teacher = {TEACHER: shared.once(_teacher_hash, setup.config["teacher"])} if setup.config.get("teacher") else {}
    files, name = shared.once(files_hash, model, setup.config["checkpoint"]), setup.warm_start
    return dataclasses.replace(
        setup,
        config=setup.config | options,
        facts=setup.facts | {"user_code": setup.facts["user_code"] | code | teacher, "model": files},
        warm_start=hash_rows([{"name": name, "files": files}, scrubbed(differing), code])[:16]
        if name and (differing or code or files)
        else name,
    )


def _teacher_hash(name: str) -> str:
    """Hash a teacher's files. One on the Hub goes by its name."""
    run = find_run(name)
    return files_hash(name, run.step() if run else None) or name


def _built_in(name: str, given: Values) -> ModelSource:
    shape = {key: given.get(key) or getattr(SIZES[name], key) for key in ShapeOptions.model_fields}
    return dataclasses.replace(find_model(name), architecture=built_in(**shape))


def _source(model: Any, step: int | None) -> ModelSource:
    return model.source if is_model(model) else open_model(model, step)


def _weights_hash(model: Any, shared: Shared) -> str:
    return tree_hash(shared.once(_source, model, None).params(0))
