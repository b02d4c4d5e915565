"""Keeping an op's call and results for its backward pass."""

from collections.abc import Callable, Collection
from functools import partial
from itertools import compress
from operator import attrgetter, is_not, itemgetter
from typing import Any, NamedTuple, get_type_hints

from torch import Tensor

TENSOR_TYPES = (Tensor, Tensor | None)

# These run without a loop in Python, which a call on a small graph would feel.
_is_given, _form_of = partial(is_not, None), attrgetter("shape", "dtype", "device")


class Note(NamedTuple):
    """What is kept beside the tensors."""

    others: tuple[Any, ...]  # the fields that are not tensors
    forms: list[Any]  # each given tensor's shape, dtype and device


class Saving:
    """Parts the tensors of a call and its results from the rest, and joins them again.

    The tensors are for `save_for_backward`, where hooks and the check for later edits see them. Those that
    `unread(call)` names are left out, and come back as None.
    """

    def __init__(self, forward: Callable[[Any], Any], unread: Callable[[Any], Collection[str]]) -> None:
        self.call_type, self.results_type = get_type_hints(forward).values()
        fields = [*get_type_hints(self.call_type).items()]
        self._call_length, self._unread = len(fields), unread
        fields += [] if self.results_type is Tensor else get_type_hints(self.results_type).items()
        tensors = [place for place, (_, kind) in enumerate(fields) if kind in TENSOR_TYPES]
        others = [place for place in range(len(fields)) if place not in tensors]
        self.names = [fields[place][0] for place in tensors]
        self._tensors_of, self._others_of = _picker(tensors), _picker(others)
        self._in_order = _picker([(tensors + others).index(place) for place in range(len(fields))])

    def part(self, call: Any, results: Any) -> tuple[list[Tensor | None], Note]:
        fields = call if self.results_type is Tensor else call + results
        tensors = list(self._tensors_of(fields))
        for name in self._unread(call):
            tensors[self.names.index(name)] = None
        return tensors, Note(self._others_of(fields), [*map(_form_of, filter(_is_given, tensors))])

    def join(self, tensors: tuple[Tensor | None, ...], note: Note) -> tuple[Any, Any]:
        """The call and, if there are several, the results."""
        # Assigning to `.data`, as `Module.to` does, escapes autograd's check, and kernels trust sizes.
        if (forms := [*map(_form_of, filter(_is_given, tensors))]) != note.forms:
            names = compress(self.names, map(_is_given, tensors))
            name = next(name for name, a, b in zip(names, forms, note.forms, strict=True) if a != b)
            raise RuntimeError(f"{name} has changed its shape, dtype or device since the forward pass")
        fields, length = self._in_order(tensors + note.others), self._call_length
        results = None if self.results_type is Tensor else self.results_type(*fields[length:])
        return self.call_type(*fields[:length]), results


def _picker(places: list[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """A function that takes these places of a tuple, always as a tuple."""
    return itemgetter(*places) if len(places) > 1 else lambda fields: tuple(fields[place] for place in places)
