"""Runs the cases, the edge sorter and short trainings on one device, and says how each went."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastfagcn.doctor.cases import CASES, CPU_CASES, DROP_IN_CASES, NODES, Inputs, awkward_edges
from fastfagcn.kernels.sort_edges import SortedEdges, sort_edges, sort_edges_with_torch

# The largest error allowed, as a share of a result's largest element. Rounding stays several times below it.
_LIMITS = {torch.float32: 1e-4, torch.float64: 1e-10, torch.bfloat16: 5e-2, torch.float16: 1e-2}
_EPOCHS = 10
# The default, "auto", shows only the winner's loss, so its two main candidates are also trained alone.
_MODELS = ("fagcn", "residual", "auto")


class Variant(NamedTuple):
    dtype: torch.dtype
    width: int

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}, width {self.width}"


_USUAL = Variant(torch.float32, 32)
_OTHERS = (
    Variant(torch.float32, 133),  # more than one tile, and not aligned
    Variant(torch.bfloat16, 64),
    Variant(torch.float16, 20),
    Variant(torch.float64, 7),
)


class Check(NamedTuple):
    """`run` raises an error if something is wrong."""

    name: str
    run: Callable[[], None]


class MismatchError(Exception):
    pass


def checks_of(backend: str, device: torch.device, is_default: bool) -> Iterator[Check]:
    cases = CASES | CPU_CASES if backend == "cpu" else CASES
    for turn, (name, case) in enumerate(cases.items()):
        # Triton compiles for seconds for each variant, so there the cases take turns at the others.
        others = [_OTHERS[turn % len(_OTHERS)]] if backend == "triton" else _OTHERS
        for variant in (_USUAL, *others):
            yield Check(f"{name} ({variant})", partial(_compare, case, backend, device, variant))
    if is_default:
        yield Check("sorting edges", partial(_check_sorter, device))
        for name, case in DROP_IN_CASES.items():
            yield Check(f"{name} beside PyG's", partial(_compare, case, backend, device, _USUAL))
        for model in _MODELS:
            yield Check(f"training {model}", partial(_check_training, model, device))


def _compare(case: Callable[[Inputs], Tensor], backend: str, device: torch.device, variant: Variant) -> None:
    found, expected = (_results(case, Inputs(backend, device, *variant, exact)) for exact in (False, True))
    for name, wanted in expected.items():
        if found[name].shape != wanted.shape:
            raise MismatchError(f"{name} has shape {tuple(found[name].shape)}, not {tuple(wanted.shape)}")
        error, limit = (
            ((found[name] - wanted).abs().max() / wanted.abs().max()).item(),
            _LIMITS[variant.dtype],
        )
        if not error <= limit:  # also if it is NaN
            raise MismatchError(f"{name} is off by {error:.2g} of its largest element; {limit:g} is allowed")


def _results(case: Callable[[Inputs], Tensor], inputs: Inputs) -> dict[str, Tensor]:
    torch.manual_seed(0)  # for the same dropout mask
    out = case(inputs)
    gradients = torch.autograd.grad(
        out, inputs.leaves, inputs.numbers(*out.shape, scale=1 / 16).to(out.dtype)
    )
    named = {f"the gradient of input {place}": each for place, each in enumerate(gradients, 1)}
    return {name: each.detach().cpu().double() for name, each in {"the output": out, **named}.items()}


def _check_sorter(device: torch.device) -> None:
    """The reference reads the sorted graph too, so the cases would not notice every fault in it."""
    edge_index = awkward_edges()
    # On a GPU, a graph without hubs is sorted in another way.
    for edges in (edge_index, edge_index[:, (edge_index > 2).all(0)]):
        for new_loops in (False, True):
            arguments = NODES, NODES, new_loops, new_loops
            found = _as_lists(sort_edges(edges.to(device), *arguments))
            if found != _as_lists(sort_edges_with_torch(edges, *arguments)):
                raise MismatchError("the sorted graph differs from torch's")


def _as_lists(edges: SortedEdges) -> list[object]:
    assert edges.degree_scale is not None
    tensors = (*edges.incoming, *edges.outgoing, edges.degree_scale.float())
    traits = edges.longest_incoming, edges.longest_outgoing, edges.is_symmetric, edges.has_duplicates
    return [*traits, *(tensor.tolist() for tensor in tensors)]


def _check_training(model: str, device: torch.device) -> None:
    """On a GPU this also captures an epoch as a CUDA graph, and replays it."""
    # Imported here, so that `doctor` can still report if pandas or pyarrow fails to import.
    from fastfagcn.training.train import train

    result = train(model=model, device=device, epochs=_EPOCHS, dropout=0.0)
    # `auto` carries on without a candidate whose loss is not finite.
    if failed := [name for name, score in (result.as_dict()["candidates"] or {}).items() if score is None]:
        raise MismatchError(f"the trial of {', '.join(failed)} gave no score")
    history = result.runs[0].history
    first, last = history[0].train_loss, history[-1].train_loss
    if not (math.isfinite(last) and last < first):
        raise MismatchError(f"the loss went from {first:.3g} to {last:.3g} in {_EPOCHS} epochs")
