"""Decides which samples share a micro-batch and a rank, so that little of the work is padding."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

CHARACTERS_PER_TOKEN = 4


def length_of(item: Any) -> int:
    """Returns the length of the item's longest part. Text counts only if the item has no numbers to go by."""

    def sizes(part: Any) -> tuple[int, int]:
        if isinstance(part, str):
            return 0, len(part) // CHARACTERS_PER_TOKEN
        if hasattr(part, "shape") or hasattr(part, "getbands"):  # The part is a tensor, array or PIL image.
            return int(np.prod(part.shape if hasattr(part, "shape") else part.size)), 0
        if isinstance(part, list | tuple) and all(
            isinstance(x, int | float) for x in part[:1] and (part[0], part[-1])
        ):
            return len(part), 0
        parts = part.values() if isinstance(part, Mapping) else part if isinstance(part, list | tuple) else ()
        numbers, text = zip((0, 0), *map(sizes, parts), strict=True)
        return max(numbers), max(text)

    numbers, text = sizes(item)
    return numbers if numbers > 1 else max(text, 1)


def in_runs(rows: Iterable[int], sizes: Sequence[int]) -> list[list[int]]:
    """Cuts `rows` into consecutive micro-batches of those sizes, and leaves out the empty ones."""
    rest = iter(rows)
    return [list(itertools.islice(rest, size)) for size in sizes if size]


def cheapest_passes(lengths: Any, most_rows: int, launch_overhead: int, budget: float) -> list[int]:
    """Cuts as many of the falling `lengths` as `budget` pays for into micro-batches, and gives their bounds.

    A micro-batch costs its tokens, padding included, and `launch_overhead` more.
    """
    costs, starts = np.zeros(len(lengths) + 1), [0]
    for end in range(1, len(lengths) + 1):
        first = np.arange(max(0, end - most_rows), end)
        choices = costs[first] + lengths[first] * (end - first) + launch_overhead
        if (cost := choices.min()) > budget:
            break
        costs[end] = cost
        starts.append(int(first[choices.argmin()]))
    bounds = [len(starts) - 1]
    while bounds[0] > 0:
        bounds.insert(0, starts[bounds[0]])
    return bounds


def balance_lengths(
    lengths: Sequence[int], ranks: int, most_rows: int, launch_overhead: int
) -> list[list[list[int]]]:
    """Returns each rank's micro-batches: runs of falling length, cut so that the slowest rank is fastest."""
    order = np.argsort(-np.array(lengths), kind="stable")

    def within(budget: int) -> list[list[list[int]]] | None:
        by_rank, rest = [], order
        for _ in range(ranks):
            bounds = cheapest_passes(np.array(lengths)[rest], most_rows, launch_overhead, budget)
            by_rank.append([rest[begin:end].tolist() for begin, end in itertools.pairwise(bounds)])
            rest = rest[bounds[-1] :]
        return None if len(rest) else by_rank

    too_little, enough = sum(lengths) // ranks, sum(lengths) + len(lengths) * launch_overhead
    best = within(enough)
    while ranks > 1 and enough - too_little > max(1, enough // 100):
        budget = (too_little + enough) // 2
        if by_rank := within(budget):
            best, enough = by_rank, budget
        else:
            too_little = budget
    assert best is not None
    return best


def micro_batches(request: Mapping[str, Any], lengths: Sequence[int]) -> list[list[int]]:
    """Returns this rank's micro-batches as indices into the request's samples, which are one or more ranks'
    slices. With no `lengths`, they stay in order."""
    slices, local = request["slices"], request["local"]
    rows = range(sum(slices[:local]), sum(slices[: local + 1]))
    if len(set(lengths)) < 2:
        return in_runs(rows, request["micro_batches"])
    if not request["tokens"]:  # Only token counts say what a further pass would cost.
        return in_runs(sorted(rows, key=lambda row: -lengths[row]), request["micro_batches"])
    return balance_lengths(lengths, len(slices), request["most_rows"], request["launch_overhead"])[local]
