"""Turns plans (see cases.py) into tests, and saves the outcome of each as it comes."""

import gc
import os
import sys
import time
import traceback
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest
import torch

import fastfagcn as ff

from . import graphs, results
from .agreement import WrongAnswer
from .cases import Case, Scope
from .layer_peers import Inputs
from .machine import describe_machine
from .memory import cap_host_memory, is_out_of_memory, settle_host_allocator
from .options import add_run_options, matches
from .timing import synchronized_clock, time_call

# A pool of compiler processes would start up in the background of the next measurements.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

SPARE_GPU_BYTES = 8 * 2**30
SCOPE = pytest.StashKey[Scope]()
MACHINE = pytest.StashKey[dict]()
MEASUREMENT = pytest.StashKey[dict]()


def pytest_addoption(parser):
    group = parser.getgroup("fastfagcn benchmarks")
    add_run_options(group.addoption)
    group.addoption("--compile-only", action="store_true", help="call each compiled peer once; save nothing")


def pytest_configure(config):
    config.addinivalue_line("markers", "plan(function): lists the cases and contenders for a Scope")
    config.addinivalue_line("filterwarnings", "ignore:Sparse CSR tensor support is in beta")
    option = config.option
    device = option.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda: torch finds no GPU")
    if option.tables and len(option.on or ()) != 1:
        raise pytest.UsageError("--nodes and the other options for tables go with one DATA")
    # A fault in the user's files shows at once. The first graph is read last, and so is kept for its cases.
    for name in reversed(option.on or ()):
        try:
            graphs.read(name, option.data, option.tables)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from error
    config.stash[SCOPE] = Scope(option.set, device, tuple(option.on or ()), tuple(option.width or ()))
    option.out = option.out or results.new_path(option.set)
    if option.out.exists() and option.out.stat().st_size:
        try:
            results.read_run(option.out)
        except (OSError, ValueError) as error:
            raise pytest.UsageError(f"--out adds only to a file of results: {error}") from error
    option.seconds = option.seconds or (0.06 if device == "cuda" else 0.2)


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("plan"):
        plan = marker.args[0](metafunc.config.stash[SCOPE])
        pairs = [(case, peer) for case, peers in plan for peer in peers]
        metafunc.parametrize("case, peer", pairs, ids=[f"{c.group}: {c.label}: {peer}" for c, peer in pairs])


# Before pytest-xdist reads the groups.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    wanted = [item for item in items if _is_wanted(item, config.option)]
    config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
    # A graph is made once, and only one is held. The huge ones come last, as do the cases without a graph.
    names = list(dict.fromkeys(_case_of(item).graph for item in wanted))
    names.sort(key=lambda name: (not name, name in graphs.HUGE))
    items[:] = sorted(wanted, key=lambda item: names.index(_case_of(item).graph))
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=synchronized_clock, disable_gc=True))
        if config.option.compile_only and _case_of(item).graph in graphs.HUGE:
            item.add_marker(pytest.mark.xdist_group(_case_of(item).graph))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Running out of memory, while a contender is set up or called, is a result like any other."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            status = results.WRONG_ANSWER if isinstance(error, WrongAnswer) else results.FAILED
            _save(item, results.Result(status, note=f"{type(error).__name__}: {error}"[:300]))
            raise
        # pytest's hooks keep the error a while longer, and its frames hold all that the contender allocated.
        traceback.clear_frames(error.__traceback__)
    else:
        if measurement := item.stash.get(MEASUREMENT, None):
            _save(item, results.Result(results.MEASURED, **measurement))
        return
    _save(item, results.Result(results.OUT_OF_MEMORY))
    _release_memory()


@pytest.fixture(scope="session", autouse=True)
def _run(pytestconfig):
    option, device = pytestconfig.option, pytestconfig.stash[SCOPE].device
    if device == "cpu":
        cap_host_memory(option.memory)
    settle_host_allocator()
    pytestconfig.stash[MACHINE] = {**describe_machine(device), "date": time.strftime("%Y-%m-%d")}
    # Collections then skip the objects of all the imports.
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def scope(pytestconfig):
    return pytestconfig.stash[SCOPE]


@pytest.fixture(scope="session")
def device(scope):
    return scope.device


@pytest.fixture(scope="session")
def _shelf():
    return {}


@pytest.fixture
def shared(case, _shelf):
    """`shared(key, make)` calls `make` once for all the cases on one graph.

    With a `version`, only the latest version of the key is kept.
    """
    if _shelf.get("graph") != case.graph:
        _shelf.clear()
        _release_memory()
        _shelf["graph"] = case.graph

    def get(key, make, version=None):
        if key not in _shelf or _shelf[key][0] != version:
            _shelf.pop(key, None)
            _shelf[key] = (version, make())
        return _shelf[key][1]

    return get


@pytest.fixture
def stored(case, pytestconfig):
    """The case's graph as it is read from its files, or None for a generated one."""
    option = pytestconfig.option
    if case.graph in graphs.PUBLIC and not (path := graphs.public_file(case.graph, option.data)).exists():
        pytest.skip(f"there is no {path}; see --data")
    return graphs.read(case.graph, option.data, option.tables)


@pytest.fixture
def edges(case, device, stored, shared):
    """The case's graph on the device."""
    if stored is None:
        return shared("edges", lambda: graphs.generated_edges(case.graph, device))
    return shared("edges", lambda: graphs.edges_of_dataset(case.graph, stored, device))


@pytest.fixture
def inputs(case, device, edges, shared):
    """Random features, gate and output gradient of the case's width and dtype."""
    version = (case.width, case.dtype)
    return shared("inputs", lambda: Inputs.random(edges.num_nodes, *version, device), version)


@pytest.fixture
def measure(request, benchmark, case, peer, device):
    """`measure(call)` times `call()` and saves the result.

    `check` gets the result of the first call, and raises if it is wrong (see agreement.py). `work` is what
    one call does, as in `(1e6, "edges")`, and gives a rate. `patience` multiplies the time spent. `warm_ups`
    counts the calls before timing, the checked one included. `on` is the device whose memory is watched.
    `memory_of` is called in place of `call` to find the peak: replaying a CUDA graph allocates nothing.
    """
    option = request.config.option
    benchmark.group = f"{case.group}: {case.label}"
    # A contender that runs out of memory never reaches the timer, which is no cause for a warning.
    benchmark.skipped = True
    torch.manual_seed(0)

    def run(call, *, check=None, work=(None, ""), patience=1, on=device, **options):
        if option.compile_only:
            call()
            return
        seconds = patience * option.seconds
        found = time_call(benchmark, call, check, peer=peer, device=on, seconds=seconds, **options)
        edges = request.node.funcargs.get("edges")
        found.update(work=work[0], unit=work[1], edges=edges.edge_index.shape[1] if edges else None)
        benchmark.extra_info.update(found)
        request.node.stash[MEASUREMENT] = found

    yield run
    # A small tensor placed in one of a peer's huge freed blocks would keep all of it from the next peer.
    if device == "cuda" and torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > SPARE_GPU_BYTES:
        torch.cuda.empty_cache()


def _case_of(item: Any) -> Case:
    return item.callspec.params.get("case")


def _is_wanted(item: Any, option: Namespace) -> bool:
    # pytest stands in a placeholder for the parameters of an empty plan.
    if not hasattr(item, "callspec") or not isinstance(case := _case_of(item), Case):
        return False
    peer = item.callspec.params["peer"]
    return (
        (not option.on or case.graph in option.on or case.group == "machine")
        and (not option.compile_only or "compiled" in peer)
        and matches(case.group, option.group)
        and matches(Path(case.graph).name, option.graph)
        and matches(peer, option.peer)
    )


def _is_saving(config: pytest.Config) -> bool:
    return not config.option.compile_only and not config.option.benchmark_disable


def _save(item: Any, result: results.Result) -> None:
    if _is_saving(item.config):
        # The machine goes with the first result, so that a run that measures nothing leaves no file.
        if machine := item.config.stash[MACHINE]:
            results.append_line(item.config.option.out, {"machine": machine})
            item.config.stash[MACHINE] = {}
        line = {
            "case": asdict(_case_of(item)),
            "peer": item.callspec.params["peer"],
            "result": asdict(result),
        }
        results.append_line(item.config.option.out, line)


def _release_memory() -> None:
    gc.collect()
    # gpu_check.sh compiles peers while the extension is being built. Until it is loaded, we hold no graph.
    if "fastfagcn._native" in sys.modules:
        ff.graph_cache.clear()
    torch.cuda.empty_cache()
