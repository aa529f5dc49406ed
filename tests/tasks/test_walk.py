"""The walk task, against a graph that is read back from its own demonstrations."""

import collections
import itertools

import numpy as np
import pytest

from rlx.tasks.builtin.walk import walk


@pytest.fixture(scope="module")
def graph():
    task, rng, onward = walk(sight=0), np.random.default_rng(0), collections.defaultdict(set)
    for row in task.train * 5:
        for before, after in itertools.pairwise(row["prompt"][0] + task.demonstrate(row, rng)):
            onward[before].add(after)
    return onward


def walks(graph, start, moves):
    """Every legal answer of at most so many moves."""
    longer = (node + rest for node in graph[start] for rest in walks(graph, node, moves - 1)) if moves else ()
    return ["", *longer]


def right_answers(graph, prompt, limit):
    return {text for text in walks(graph, prompt[0], limit) if text and text.find(prompt[2]) == len(text) - 1}


def test_every_node_has_three_edges_out_and_three_in(graph):
    assert len(graph) == 62 and all(len(onward - {node}) == 3 for node, onward in graph.items())
    assert set(collections.Counter(itertools.chain(*graph.values())).values()) == {3}


def test_the_reward_passes_the_walks_that_first_reach_the_goal_in_time_and_no_others(graph):
    task = walk(difficulty=6)
    for prompt in (row["prompt"] for row in task.held_out[::10]):
        right = right_answers(graph, prompt, 6)
        flawed = [changed for text in right for changed in (text[1:], f"{text} ", f"é{text}", prompt[0] + text)]
        answers = [*walks(graph, prompt[0], 7), *flawed, prompt[2]]
        assert task.rewards[0]([prompt] * len(answers), answers) == [float(text in right) for text in answers]


@pytest.mark.parametrize("limit", [6, 8])
def test_the_right_answers_are_counted(graph, limit):
    task = walk(difficulty=limit)
    rows = task.held_out[::3]
    assert list(map(task.count_answers, rows)) == [len(right_answers(graph, row["prompt"], limit)) for row in rows]
    assert min(map(task.count_answers, task.train)) > 1


def test_there_are_few_prompts_and_none_is_near_its_goal(graph):
    task = walk()
    assert 100 <= len(task.train) <= 200
    assert not any(right_answers(graph, row["prompt"], 2) for row in (*task.train, *task.held_out, *task.test))


def test_demonstrations_arrive_more_often_the_further_they_see(graph):
    def arrivals(sight):
        task, rng = walk(sight=sight), np.random.default_rng(0)
        return np.mean([task.demonstrate(row, rng).endswith(row["prompt"][2]) for row in task.train * 3])

    assert arrivals(0) < arrivals(1) < 0.4 < arrivals(2) < arrivals(8) == 1
