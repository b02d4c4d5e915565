"""A hash table of short texts that works on whole arrays of them.

Arrow and pandas look up one text after another and wait for memory each time. NumPy's gathers overlap those
waits, which is what lets a large edge list load at about the speed of parsing it.
"""

import secrets
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MAX_KEY_BYTES = 128
# Follows any text from which keys are cut, so that whole words can be read at its end.
PADDING = b"\xff" * MAX_KEY_BYTES

_EMPTY = -1
_SLOTS_PER_KEY = 3
_KEYS_PER_STEP = 1 << 16


def words_at(padded: bytes, starts: np.ndarray, words: int) -> np.ndarray:
    """The little-endian uint64 words that follow each of `starts`, one row for each."""
    windows: np.ndarray = np.ndarray(len(padded) - 8 * words + 1, f"V{8 * words}", padded, strides=(1,))
    return windows[starts].view("<u8").reshape(-1, words)


def keys_of(padded: bytes, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Slices of `padded`, which hold no zero byte, as rows of words filled up with zeros."""
    words = max(1, -(-int(lengths.max(initial=0)) // 8))
    keys = words_at(padded, starts, words)
    keys &= _masks(words).take(lengths, axis=0)
    return keys


@cache
def _masks(words: int) -> np.ndarray:
    return (np.tri(8 * words + 1, 8 * words, -1, np.uint8) * np.uint8(255)).view(np.uint64)


class IdTable:
    """Numbers keys from 0 in order of first appearance. Threads may `find` at once while none calls `add`."""

    def __init__(self, expected: int = 0) -> None:
        self.count = 0
        # The numbers do not depend on the hash, so a random one costs nothing and no file is slow for good.
        self._factor = np.uint64(secrets.randbits(64) | 1)
        self._keys = np.zeros((1, 1), np.uint64)
        self._slots = np.full(1 << max(8, (_SLOTS_PER_KEY * expected).bit_length()), _EMPTY, np.int32)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The number of each key, or -1."""
        if keys.shape[1] > self._keys.shape[1]:
            return np.full(len(keys), _EMPTY, np.int32)
        keys = _widened(keys, self._keys.shape[1])
        places = self._hash(keys)
        numbers = self._slots.take(places, mode="wrap")
        pending = np.flatnonzero(self._differ(numbers, keys) & (numbers != _EMPTY))
        while len(pending):
            places[pending] += 1
            numbers[pending] = found = self._slots.take(places.take(pending), mode="wrap")
            pending = pending[self._differ(found, keys.take(pending, axis=0)) & (found != _EMPTY)]
        return numbers

    def add(self, keys: np.ndarray) -> np.ndarray:
        """The number of each key, which is a new one if need be."""
        first, stop = self.count, self.count + len(keys)
        self._reserve(stop, keys.shape[1])
        self._keys[first:stop] = keys = _widened(keys, self._keys.shape[1])
        numbers, places = self._claim(first, stop)
        # Each key was entered under its own row; close the gaps that repeated and known keys leave.
        is_new = numbers == np.arange(first, stop, dtype=np.int32)
        self.count += int(np.count_nonzero(is_new))
        if self.count < stop:
            closed = np.cumsum(is_new, dtype=np.int32) + np.int32(first - 1)
            numbers = np.where(numbers < first, numbers, closed.take(numbers - first, mode="clip"))
            self._slots[places[is_new]] = numbers[is_new]
            self._keys[first : self.count] = keys.compress(is_new, axis=0)
        return numbers

    def add_texts(self, texts: pa.StringArray) -> np.ndarray | None:
        """Like `add`, unless one of the texts cannot be a key: then nothing is added."""
        numbers = np.empty(len(texts), np.int32)
        if not len(texts):
            return numbers
        offsets = np.frombuffer(texts.buffers()[1], np.int32)[texts.offset :][: len(texts) + 1]
        padded = bytes(texts.buffers()[2] or b"") + PADDING
        starts, lengths = offsets[:-1], np.diff(offsets)
        if lengths.max() > MAX_KEY_BYTES or padded.find(b"\0", offsets[0], offsets[-1]) >= 0:
            return None
        for start in range(0, len(texts), _KEYS_PER_STEP):
            step = slice(start, start + _KEYS_PER_STEP)
            numbers[step] = self.add(keys_of(padded, starts[step], lengths[step]))
        return numbers

    def texts(self) -> pa.Array:
        """The keys as binary strings, in the order of their numbers."""
        keys = self._keys[: self.count]
        texts = pa.array(keys.view(f"S{8 * keys.shape[1]}").ravel(), pa.binary())
        # Arrow cuts a large result into chunks.
        return texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts

    def _claim(self, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Give the stored keys `first` to `stop` a slot each; return the row that owns it, and the slot."""
        owners, slots = np.empty(stop - first, np.int32), np.empty(stop - first, np.int64)
        rows = np.arange(first, stop, dtype=np.int32)
        keys = self._keys[first:stop]
        places = self._hash(keys)
        while len(rows):
            # Equal keys probe in step. As unsigned, an empty slot is the largest, so the first row wins.
            np.minimum.at(self._slots.view(np.uint32), *self._vacant(places, rows))
            owners[rows - first] = found = self._slots.take(places)
            slots[rows - first] = places
            lost = np.flatnonzero(self._differ(found, keys))
            rows, keys = rows.take(lost), keys.take(lost, axis=0)
            places = (places.take(lost) + 1) & (len(self._slots) - 1)
        return owners, slots

    def _vacant(self, places: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        vacant = np.flatnonzero(self._slots.take(places) == _EMPTY)
        return places.take(vacant), rows.take(vacant).view(np.uint32)

    def _reserve(self, count: int, words: int) -> None:
        capacity, width = self._keys.shape
        if count > capacity or words > width:
            keys = np.zeros(
                (max(2 * count, len(self._slots) // _SLOTS_PER_KEY), max(words, width)), np.uint64
            )
            keys[: self.count, :width] = self._keys[: self.count]
            self._keys = keys
        if _SLOTS_PER_KEY * count > len(self._slots):
            self._slots = np.full(2 << (_SLOTS_PER_KEY * count).bit_length(), _EMPTY, np.int32)
            self._claim(0, self.count)

    def _hash(self, keys: np.ndarray) -> np.ndarray:
        # From the last word to the first, so that zero words at the end change nothing.
        mixed = keys[:, -1] * self._factor
        for word in reversed(range(keys.shape[1])):
            mixed ^= mixed >> np.uint64(32)
            if word:
                mixed ^= keys[:, word - 1]
            mixed *= self._factor
        mixed >>= np.uint64(65 - len(self._slots).bit_length())
        return mixed.view(np.int64)

    def _differ(self, numbers: np.ndarray, keys: np.ndarray) -> np.ndarray:
        unequal = self._keys.take(numbers, axis=0, mode="clip") != keys
        if keys.shape[1] in (1, 2, 4, 8):
            return unequal.view(f"u{keys.shape[1]}").ravel() != 0
        return np.logical_or.reduce(list(unequal.T))


def factorize(texts: pa.StringArray) -> np.ndarray:
    """A number for each text, equal for equal texts, counting from 0 in order of first appearance."""
    numbers = IdTable(expected=min(len(texts), 1 << 22)).add_texts(texts)
    return np.array(pc.dictionary_encode(texts).indices) if numbers is None else numbers


def _widened(keys: np.ndarray, words: int) -> np.ndarray:
    return keys if keys.shape[1] == words else np.pad(keys, ((0, 0), (0, words - keys.shape[1])))
