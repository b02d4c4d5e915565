"""Single training runs, spread over processes. Each is appended to a log as it ends, and never repeated."""

import json
import math
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

import fastfagcn as ff
from fastfagcn.data import Dataset, load_dataset
from fastfagcn.data.generate import two_class_dataset
from fastfagcn.training.errors import DivergedError
from fastfagcn.training.results import Progress
from fastfagcn.training.settings import Settings
from fastfagcn.training.splits import split_of_run

from ..machine import describe_machine
from .edge_figures import measure_edges

TWO_CLASS = "two_class"


class Job(NamedTuple):
    """`graph` names a file in the data folder, or is two_class/PROBABILITY/FILTER."""

    graph: str
    settings: Settings
    split: int
    # A search never gets to see a test score.
    tested: bool = True
    # Whether to log what the model has learned about the edges.
    explained: bool = False

    def as_dict(self) -> dict[str, Any]:
        return {**self._asdict(), "settings": self.settings.as_dict()}

    @property
    def key(self) -> str:
        return json.dumps(self.as_dict(), sort_keys=True)


@dataclass
class _Deadline(Progress):
    moment: float

    def advanced(self, *_: Any) -> None:
        if time.time() > self.moment:
            raise TimeoutError


@cache
def _load(path: Path) -> Dataset:
    return load_dataset(path)


def _two_class(variant: str, settings: Settings) -> Dataset:
    """A fixed filter is applied to the features, and the same model then learns from them without edges."""
    probability, kind = variant.split("/")
    dataset = two_class_dataset(float(probability), seed=settings.seed)
    if kind == "fagcn":
        return dataset
    graph = ff.Graph.undirected(torch.from_numpy(dataset.edge_index), dataset.num_nodes)
    x = ff.frequency_filter(torch.from_numpy(dataset.x), graph, vars(settings)["eps"], kind=kind)
    return replace(dataset, x=x.numpy(), edge_index=np.empty((2, 0), np.int32))


def _run(job: Job, data: Path, device: str, deadline: float) -> dict[str, Any] | None:
    if time.time() > deadline:
        return None
    name, _, variant = job.graph.partition("/")
    dataset = _two_class(variant, job.settings) if name == TWO_CLASS else _load(data / f"{name}.npz")
    if dataset.splits:
        dataset = replace(dataset, splits=[dataset.splits[job.split % len(dataset.splits)]])
    record, started = job.as_dict(), time.perf_counter()
    try:
        with TemporaryDirectory() as folder:
            out = folder if job.explained else None
            result = ff.train(
                dataset, out=out, device=device, progress=_Deadline(deadline), **record["settings"]
            )
            if job.explained:
                training_nodes = split_of_run(dataset, job.settings, 0).train
                record["edges"] = measure_edges(Path(folder), dataset, training_nodes, device)
    except TimeoutError:
        return None
    except DivergedError:
        if job.tested:
            raise
        return {**record, "val": 0.0}
    run = result.runs[0]
    record |= {"metric": result.metric, "val": run.val, "best_epoch": run.best_epoch}
    record |= {"seconds": round(time.perf_counter() - started, 2), "machine": _machine(device)}
    return {**record, "test": run.test} if job.tested else record


@cache
def _machine(device: str) -> str:
    return f"{describe_machine(device)['hardware']}; torch {torch.__version__}"


class Runner:
    def __init__(self, log: Path, data: Path, device: str, processes: int, seconds: float = math.inf) -> None:
        self._log, self._arguments = log, (data, device, time.time() + seconds)
        self._records: dict[str, dict[str, Any]] = {}
        log.parent.mkdir(parents=True, exist_ok=True)
        for line in log.read_text().splitlines() if log.exists() else ():
            self._remember(json.loads(line))
        self.failures = 0
        self._pool = None
        if processes > 1:
            context = multiprocessing.get_context("spawn")
            self._pool = ProcessPoolExecutor(processes, context, torch.set_num_threads, (1,))

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)

    def records(self, jobs: Iterable[Job]) -> list[dict[str, Any]]:
        """The results of those jobs that have been run."""
        return [record for job in jobs if (record := self._records.get(job.key))]

    def run(self, jobs: Iterable[Job]) -> None:
        """Start the jobs that have no result yet, in order, until the time is up."""
        waiting = [job for job in dict.fromkeys(jobs) if job.key not in self._records]
        for done, record in enumerate(filter(None, self._outcomes(waiting)), start=1):
            self._remember(record)
            with self._log.open("a") as log:
                log.write(json.dumps(record) + "\n")
            if done % 20 == 0 or done == len(waiting):
                print(f"{done} of {len(waiting)} runs", file=sys.stderr, flush=True)

    def _outcomes(self, jobs: list[Job]) -> Iterator[dict[str, Any] | None]:
        """A run that fails is reported, and does not cost the others their results."""
        calls: Iterable[Callable[[], Any]] = (partial(_run, job, *self._arguments) for job in jobs)
        if self._pool is not None and time.time() < self._arguments[-1]:
            calls = (future.result for future in as_completed(map(self._pool.submit, calls)))
        for call in calls:
            try:
                yield call()
            except Exception:
                self.failures += 1
                traceback.print_exc()

    def _remember(self, record: dict[str, Any]) -> None:
        job = Job(**{name: record[name] for name in Job._fields if name in record})
        job = job._replace(settings=Settings(**record["settings"]))
        self._records[job.key] = record
