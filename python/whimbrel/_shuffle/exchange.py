"""The graph that sends rows from every input partition to every output partition, in their order.

A block holds the rows that one run of inputs has for one run of outputs. Stage by stage the runs of
inputs grow and the runs of outputs shrink, so the number of blocks stays between the two counts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from dask._task_spec import Task, TaskRef

from whimbrel._shuffle.bundle import Bundle
from whimbrel._shuffle.stages import BRANCH, count_stages, group

# Each input of a task costs a descriptor and a mapping.
_MOST_INPUTS = 256


class Cargo(Protocol):
    """What an exchange needs to know of its rows."""

    def begin(self, partition: Any) -> Any:
        """The block that holds an input partition."""

    def split(self, block: Any, bounds: tuple[int, ...]) -> list[Any]:
        """One block for each run of outputs, from one bound up to the next."""

    def join(self, blocks: list[Any]) -> Any:
        """One block of all their rows, in order."""

    def end(self, block: Any) -> Any:
        """The output partition that a block holds."""


def exchange(
    name: str,
    cargo: Cargo,
    inputs: Sequence[Any],
    output_count: int,
    wanted: Sequence[int],
    branch: int | None,
    shared_memory: bool,
) -> dict[Any, Task]:
    """Tasks that make ``(name, i)`` from the rows for output ``wanted[i]``."""
    stages = max(
        count_stages(output_count, max(branch or BRANCH, 2)), count_stages(len(inputs), _MOST_INPUTS)
    )
    splits = _plan_splits(output_count, stages)
    tasks: dict[Any, Task] = {}

    def add(key: Any, *call: Any) -> TaskRef:
        tasks[key] = Task(key, *call)
        return TaskRef(key)

    def pieces(bundles: list[TaskRef], position: int) -> tuple[Any, ...]:
        """Arguments for a task that takes one piece of each."""
        if shared_memory:
            return position, *bundles
        # The cut runs where the bundle is, so that only the piece travels.
        return 0, *(add((cut_name, len(tasks)), Bundle.cut, bundle, position) for bundle in bundles)

    # For each run of outputs, its bundle from each run of inputs.
    cut_name, split_name, relay_name = (f"{step}-{name}" for step in ("cut", "split", "relay"))
    level = [
        [add((split_name, at), _split, cargo, splits[0][0], TaskRef(key)) for at, key in enumerate(inputs)]
    ]
    for stage in range(1, stages):
        runs = group(len(level[0]), round(len(inputs) ** (1 - stage / stages)))
        level = [
            [
                add(
                    (relay_name, stage, column, row),
                    _relay,
                    cargo,
                    splits[stage][column],
                    *pieces(level[parent][run.start : run.stop], position),
                )
                for row, run in enumerate(runs)
            ]
            for column, (parent, position) in enumerate(_list_pieces(splits[stage - 1]))
        ]
    places = _list_pieces(splits[-1])
    for at, output in enumerate(wanted):
        parent, position = places[output]
        add((name, at), _gather, cargo, *pieces(level[parent], position))
    return tasks


def _plan_splits(output_count: int, stages: int) -> list[list[tuple[int, ...]]]:
    """For each stage and each of its runs of outputs, the bounds of the runs that it is split into."""
    bounds = list(range(output_count + 1))
    splits = []
    for stage in reversed(range(stages)):
        runs = group(len(bounds) - 1, round(output_count ** (stage / stages)))
        splits.append([tuple(bounds[run.start : run.stop + 1]) for run in runs])
        bounds = [*(bounds[run.start] for run in runs), output_count]
    return splits[::-1]


def _list_pieces(splits: list[tuple[int, ...]]) -> list[tuple[int, int]]:
    """For each run that a stage makes, the run that it comes from and its position there."""
    return [(parent, position) for parent, bounds in enumerate(splits) for position in range(len(bounds) - 1)]


def _split(cargo: Cargo, bounds: tuple[int, ...], partition: Any) -> Bundle:
    return Bundle(cargo.split(cargo.begin(partition), bounds))


def _relay(cargo: Cargo, bounds: tuple[int, ...], position: int, *bundles: Bundle) -> Bundle:
    return Bundle(cargo.split(cargo.join([bundle.take(position) for bundle in bundles]), bounds))


def _gather(cargo: Cargo, position: int, *bundles: Bundle) -> Any:
    return cargo.end(cargo.join([bundle.take(position) for bundle in bundles]))
