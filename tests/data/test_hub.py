"""`hf:` sources and `datasets` objects, with the real library."""

import sys

import pytest

import rlx
from rlx.data.formats import read_source
from rlx.data.formats.memory import as_source, holding_rows
from rlx.data.rows import Columns, read_rows
from rlx.data.sources import eval_sets, with_sources
from rlx.errors import UserError
from tests.hub import hub  # noqa: F401


def rows(name, count=2):
    return [{"question": f"{name} {n}?", "answer": str(n)} for n in range(count)]


@pytest.fixture
def published(hub):  # noqa: F811
    hub.commit("us/plain", {"default": {"train": rows("train", 4), "test": rows("test")}})
    hub.commit("us/several", {"main": {"train": rows("main"), "test": rows("main test")}, "test": {"dev": rows("dev")}})
    return hub


def test_a_lone_name_is_a_config_if_there_is_one_and_else_a_split(published, capsys):
    for source, expected in {
        "hf:us/plain": rows("train", 4),
        "hf:us/plain:test": rows("test"),
        "hf:us/plain:train[:50%]": rows("train"),
        "hf:us/plain:default:train[:1]+test": rows("train", 1) + rows("test"),
        "hf:us/several:main": rows("main"),
        "hf:us/several:main:test": rows("main test"),
        "hf:us/several:test": rows("dev"),
    }.items():
        assert (found := read_source(source)) == expected
    assert found.notes == ["hf:us/several:test: read the split dev of the config test"]
    assert found[1].place == "hf:us/several:test row 2"
    assert capsys.readouterr().out == ""


def test_mistakes_list_the_choices_before_any_data_is_downloaded(published):
    for source, message in {
        "hf:us/plain:dev": "no split dev: its splits are 'train', 'test'$",
        "hf:us/plain:other:test": "no config other: .* one of 'default'$",
        "hf:us/several": "must name a config: give hf:us/several:CONFIG.* 'main', 'test'$",
        "hf:us/several:train": "must name a config",
        "hf:us/several:main:dev": "no split dev: its splits are 'train', 'test'",
        "hf:us/nothing": "cannot read hf:us/nothing: .*doesn't exist",
        "hf:us/plain@v9": "Revision 'v9' doesn't exist",
        "hf://datasets/us/plain": "not of the form",
        "hf:": "not of the form",
    }.items():
        with pytest.raises(UserError, match=message):
            read_source(source)
    assert set(published.downloaded) == {"README.md"}


def test_a_revision_keeps_the_rows_that_it_had(hub):  # noqa: F811
    first = hub.commit("us/growing", {"default": {"train": rows("old")}})
    hub.commit("us/growing", {"default": {"train": rows("new")}})
    assert (read_source(f"hf:us/growing@{first}:train"), read_source("hf:us/growing")) == (rows("old"), rows("new"))


def test_what_was_read_once_is_read_with_no_network(published, monkeypatch):
    sources = ["hf:us/plain:test", "hf:us/several:main", "hf:us/several:main:test"]
    online = list(map(read_source, sources))
    published.repositories.clear()
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert list(map(read_source, sources)) == online
    with pytest.raises(UserError, match="Couldn't find cache"):
        read_source("hf:us/several:test:dev")


def test_chats_are_read_and_scored(hub):  # noqa: F811
    chat = [{"role": "user", "content": "6 x 7?"}]
    hub.commit("us/chats", {"default": {"test": [{"prompt": chat, "answer": "42", "completion": "It is 42."}]}})
    assert read_rows("hf:us/chats", Columns())[0]["prompt"] == chat
    assert rlx.score("hf:us/chats")["total"].tolist() == [1]


def test_a_set_is_named_after_its_source():
    assert [*eval_sets(["hf:openai/gsm8k:main:test", "math=hf:us/plain"])] == ["gsm8k-main-test", "math"]


def test_without_the_library_its_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match=r"pip install '\.\[datasets\]'"):
        read_source("hf:us/plain")


@holding_rows()
def test_the_librarys_objects():
    datasets = pytest.importorskip("datasets")
    given = [{"prompt": [{"role": "user", "content": "a"}], "weight": 0.1}, {"prompt": [], "weight": None}]
    dataset = datasets.Dataset.from_list(given).cast_column("weight", datasets.Value("float32"))
    for form in (None, "numpy", "pandas", "arrow"):
        assert read_source(as_source(dataset.with_format(form), "data")) == given
    assert read_source(as_source(dataset.with_transform(lambda _: {"a": [1]}).select([0]), "data")) == [{"a": 1}]
    features = datasets.Features(grid=datasets.Array2D((1, 2), "float32"))
    assert read_source(as_source(datasets.Dataset.from_dict({"grid": [[[1, 2]]]}, features), "data")) == [
        {"grid": [[1, 2]]}
    ]
    splits = datasets.DatasetDict(easy=dataset, hard=dataset.select([1]))
    sets = with_sources({"eval_data": splits})["eval_data"]
    assert {name: read_source(source) for name, source in sets.items()} == {"easy": given, "hard": given[1:]}
    with pytest.raises(UserError, match=r"dict of \['easy', 'hard'\]: pass .* one split"):
        as_source(splits, "data")
    with pytest.raises(UserError, match="is a stream"):
        as_source(dataset.to_iterable_dataset(), "data")
