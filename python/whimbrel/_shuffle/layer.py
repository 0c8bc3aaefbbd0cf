"""The layer that holds our tasks in a collection's graph."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from dask._task_spec import Task, TaskRef
from dask.base import clone_key
from dask.highlevelgraph import MaterializedLayer


class TaskLayer(MaterializedLayer):  # type: ignore[misc]
    """Dask's ``clone`` and ``bind`` rename the inputs of tuples only, and these tasks are objects."""

    def clone(self, keys: set[Any], seed: Hashable, bind_to: Any = None) -> tuple[TaskLayer, bool]:
        from dask.graph_manipulation import chunks

        tasks = {key: task for key, task in self.items() if key not in keys}
        is_bound = False
        for old_key in filter(keys.__contains__, self):
            key, task = clone_key(old_key, seed), self[old_key]
            renamed = {name: clone_key(name, seed) for name in task.dependencies & keys}
            tasks[key] = task.substitute(renamed, key=key)
            if bind_to is not None and not renamed:
                tasks[key], is_bound = Task(key, chunks.bind, tasks[key], TaskRef(bind_to)), True
        return TaskLayer(tasks, self.annotations), is_bound
