"""Rows that are passed as a Python object read like a JSONL file of them."""

import copy
import datetime
import re

import jax.numpy as jnp
import numpy as np
import pandas
import pytest

import rlx
from rlx.data.formats import read_source
from rlx.data.formats.memory import as_source, holding_rows
from rlx.data.sources import eval_sets, with_sources

ROWS = [
    {"question": "1+1\u2028é", "answer": 2, "tags": ["a"]},
    {"question": "2+2", "answer": 4, "tags": []},
]
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}


class IterableDataset:
    def __iter__(self):
        while True:
            yield ROWS[0]


class Dataset:
    def __iter__(self):
        return iter(ROWS)

    def __len__(self):
        return len(ROWS)


@holding_rows()
def read(data):
    return read_source(as_source(data, "data"))


@pytest.mark.parametrize("data", [ROWS, tuple(ROWS), COLUMNS, pandas.DataFrame(ROWS, index=[7, 3]), Dataset()])
def test_every_kind_of_table_gives_the_same_rows(data):
    rows = read(data)
    assert rows == ROWS
    assert [row.place for row in rows] == ["row 1 of data", "row 2 of data"]


def test_a_data_frames_cells_become_pythons_own():
    table = pandas.DataFrame(
        {
            "text": ["a", np.nan],
            "count": pandas.array([2**60 + 1, None], "Int64"),
            "share": np.array([0.1, np.nan], np.float32),
            "flag": [True, False],
            "cells": [np.array([[0.1, 2]], np.float32), np.array([{"role": np.str_("user")}])],
            "more": [jnp.arange(2), (1, "b")],
        }
    )
    first = {"text": "a", "count": 2**60 + 1, "share": 0.1, "flag": True, "cells": [[0.1, 2.0]], "more": [0, 1]}
    second = {"text": None, "count": None, "share": None, "flag": False, "cells": [{"role": "user"}], "more": [1, "b"]}
    assert repr(read(table)) == repr([first, second])


def holds_itself():
    row = {}
    row["self"] = row
    return row


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": Dataset(), "test": Dataset()}, "data is a dict of ['train', 'test']: pass a list of rows or one"),
        (ROWS[0], "pass a list of rows"),
        (IterableDataset(), "list(dataset.take("),
        ([], "data has no rows"),
        (["a.jsonl"], "row 1 of data is 'a.jsonl', and not a dict"),
        ({"a": [1, 2], "b": [1]}, "differ in length: {'a': 2, 'b': 1}"),
        (pandas.DataFrame([[1, 2]], columns=["a", "a"]), "two columns called 'a'"),
        (pandas.DataFrame([["x"]]), "not a dict whose keys are text"),
        ([{"a": 1}, {"a": [{1, 2}]}], "row 2 of data: the column 'a' holds {1, 2}, which JSON cannot hold"),
        ([{"a": {1: "one"}}], "the column 'a' holds {1: 'one'}"),
        ([{"a": datetime.date(2020, 1, 1)}], "the column 'a' holds datetime.date"),
        ([{"a": np.array([5], "timedelta64[ns]")}], "timedelta64"),
        ([{"a": "\ud83d"}], r"the column 'a' holds '\ud83d'"),
        ([holds_itself()], "row 1 of data is nested deeper"),
    ],
)
def test_what_is_not_rows_of_json_values_is_refused_by_name(data, message):
    with pytest.raises(rlx.UserError, match=re.escape(message)):
        read(data)


@pytest.mark.parametrize(
    ("given", "names"),
    [
        (ROWS, ["eval_data"]),
        (COLUMNS, ["eval_data"]),
        (Dataset(), ["eval_data"]),
        ([ROWS, pandas.DataFrame(ROWS)], ["eval_data-0", "eval_data-1"]),
        ({"a": ROWS, "b": Dataset(), "c": pandas.DataFrame(ROWS)}, ["a", "b", "c"]),
        ({"a": COLUMNS}, ["a"]),
    ],
)
def test_held_out_rows_are_one_set_or_several(given, names, tmp_path):
    with holding_rows():
        sets = eval_sets(with_sources({"eval_data": given}, tmp_path)["eval_data"])
        assert {name: read_source(source) for name, source in sets.items()} == dict.fromkeys(names, ROWS)


def test_a_reward_cannot_change_the_users_rows():
    def spoils(completions, tags, **_):
        return [float(len(each.append("x") or each)) for each in tags]

    rows = [{**copy.deepcopy(row), "completion": "2"} for row in ROWS]
    before = copy.deepcopy(rows)
    assert rlx.score(rows, reward=spoils)["total"].tolist() == [2, 1]
    assert rows == before
