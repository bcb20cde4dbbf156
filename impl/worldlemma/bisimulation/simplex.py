"""The compiled core: a warm-started network simplex for many small transport problems.

A plan from m sources to n sinks is a spanning tree on m + n nodes, sources first, rooted at
node 0. Each other node stores its parent and the flow on the arc between them. The trees of
all problems lie end to end in two flat arrays, and persist between calls.

Three choices make it exact where a floating-point simplex is not:

- Masses are integers, so flows never drift and a degenerate arc carries exactly zero.
- Trees stay strongly feasible (only a source hangs by an empty arc), so pivots cannot cycle.
- Each potential is a sum of two floats, so one huge cost cannot hide the small ones.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from worldlemma._core.compilation import compiled, subroutine
from worldlemma.bisimulation.checks import Floats, Integers

TOTAL_MASS = 2**62
"""The integer mass that stands for probability 1."""
EPSILON = 2.0**-52
_UNIT = 1 / TOTAL_MASS
_DUST = 2**11  # a flow of 2 EPSILON, which rounding of the probabilities can explain
_COST_CAP = 2.0**63  # one unit of flow at this cost is worse than the whole current plan
_PRICING_BLOCK = 64


class Laws(NamedTuple):
    """Sparse laws. Law `row * A + action` fills `start[law]:start[law + 1]` of the rest."""

    start: Integers
    point: NDArray[np.uint32]
    mass: Integers


class Trees(NamedTuple):
    """One plan for each pair of rows and each action, in that order."""

    first: Integers
    second: Integers
    parent: NDArray[np.uint16]
    flow: Integers


class Scratch(NamedTuple):
    """Working space for the largest problem."""

    cost: Floats
    high: Floats
    low: Floats
    depth: Integers
    stack: Integers
    distance: Floats
    bound: Floats
    offset: Integers
    exact: NDArray[np.bool_]


class Choice(NamedTuple):
    """For each pair: the largest value, the action that attains it, and where its tree lies."""

    value: Floats
    action: Integers
    offset: Integers


class _Problem(NamedTuple):
    sources: int  # where each law starts in `Laws`
    sinks: int
    m: int
    n: int
    at: int  # where the tree starts in `Trees`


@subroutine
def _up(index: int) -> np.uint64:
    """An unsigned index, which spares numba the test for counting from the end."""
    return np.uint64(index)


@subroutine
def _problem(laws: Laws, trees: Trees, pair: int, action: int, actions: int, at: int) -> _Problem:
    one, other = trees.first[pair] * actions + action, trees.second[pair] * actions + action
    sources, sinks = laws.start[one], laws.start[other]
    m, n = laws.start[one + 1] - sources, laws.start[other + 1] - sinks
    return _Problem(sources, sinks, m, n, at)


@subroutine
def _arc(laws: Laws, trees: Trees, problem: _Problem, node: int) -> tuple[int, int]:
    """The two points joined by the arc above `node`."""
    above = int(np.int64(trees.parent[_up(problem.at + node)]))
    source, sink = min(node, above), max(node, above) - problem.m
    return laws.point[_up(problem.sources + source)], laws.point[_up(problem.sinks + sink)]


@subroutine
def _power(x: float, p: float) -> float:
    return x * x if p == 2 else float(x**p)


@compiled
def plant(laws: Laws, trees: Trees, actions: int) -> None:
    """Start every tree by the north-west corner rule, which pairs the laws' points in order."""
    at = 0
    for pair in range(len(trees.first)):
        for action in range(actions):
            sources, sinks, m, n, _ = _problem(laws, trees, pair, action, actions, at)
            i, j, node, above = 0, 0, m, 0
            supply, demand = laws.mass[sources], laws.mass[sinks]
            while True:
                moved = min(supply, demand)
                trees.parent[at + node], trees.flow[at + node] = above, moved
                supply, demand = supply - moved, demand - moved
                if supply == 0 and i + 1 < m:
                    i += 1
                    node, above, supply = i, m + j, laws.mass[sources + i]
                elif j + 1 < n:
                    j += 1
                    node, above, demand = m + j, i, laws.mass[sinks + j]
                else:
                    break
            at += m + n


@subroutine
def _plan_distance(laws: Laws, trees: Trees, problem: _Problem, ground: Floats, p: float) -> float:
    """(sum of flow * distance^p)^(1/p), without overflow or underflow at any p."""
    total, longest = 0.0, 0.0
    for node in range(1, problem.m + problem.n):
        flow = trees.flow[_up(problem.at + node)]
        length = ground[_arc(laws, trees, problem, node)]
        if p == 1:
            total += flow * (flow > _DUST) * length
        elif flow > 0 and length > longest:
            total, longest = total * _power(longest / length, p) + flow, length
        elif flow > 0 and length > 0:
            total += flow * _power(length / longest, p)
    return total * _UNIT if p == 1 else float(longest * (total * _UNIT) ** (1 / p))


@subroutine
def _set_potentials(trees: Trees, problem: _Problem, scratch: Scratch) -> float:
    """Make each arc's cost the sum of its ends' potentials. Returns their rounding error."""
    _, _, m, n, at = problem
    cost, high, low, depth, stack = scratch[:5]
    for node in range(m + n):
        depth[node] = -1
    depth[0], high[0], low[0], error = 0, 0.0, 0.0, 0.0
    for start in range(1, m + n):
        above, waiting = start, 0
        while depth[above] < 0:
            stack[waiting] = above
            above, waiting = int(np.int64(trees.parent[at + above])), waiting + 1
        while waiting > 0:
            waiting -= 1
            node = stack[waiting]
            arc = cost[min(node, above) * n + max(node, above) - m]
            rounded = arc - high[above]
            taken = rounded - arc  # Knuth's two-sum recovers what the subtraction lost
            lost = (arc - (rounded - taken)) - (high[above] + taken)
            high[node], low[node], depth[node] = rounded, lost - low[above], depth[above] + 1
            error += abs(low[node])
            above = node
    return 4 * EPSILON * error


@subroutine
def _entering_arc(
    problem: _Problem, scratch: Scratch, row: int, error: float
) -> tuple[int, int, int]:
    """The arc that most improves the plan in the first block of rows, from `row`, with any.

    Returns its source (-1 when the plan is optimal), its sink, and the row to try next.
    """
    m, n = problem.m, problem.n
    cost, high, low = scratch[:3]
    best, source, sink = -error, -1, -1
    for scanned in range(1, m + 1):
        for j in range(n):
            price = (high[row] + high[_up(m + j)]) + (low[row] + low[_up(m + j)])
            reduced = cost[_up(row * n + j)] * (1 + 4 * EPSILON) - price
            if reduced < best:
                best, source, sink = reduced, row, m + j
        row = row + 1 if row + 1 < m else 0
        if source >= 0 and scanned * n >= _PRICING_BLOCK and scanned >= 4:
            break
    return source, sink, row


@subroutine
def _pivot(trees: Trees, problem: _Problem, depth: Integers, source: int, sink: int) -> None:
    """Push flow round the cycle that the arc from `source` to `sink` closes.

    The arc that leaves is the last to empty going round from the apex (Cunningham's rule).
    """
    parent, flow, m, at = trees.parent, trees.flow, problem.m, problem.at
    a, b = source, sink
    least_a, least_b, leaving_a, leaving_b = TOTAL_MASS + 1, TOTAL_MASS + 1, -1, -1
    while a != b:
        if depth[a] >= depth[b]:
            if a < m and flow[at + a] < least_a:
                least_a, leaving_a = flow[at + a], a
            a = int(np.int64(parent[at + a]))
        else:
            if b >= m and flow[at + b] <= least_b:
                least_b, leaving_b = flow[at + b], b
            b = int(np.int64(parent[at + b]))
    apex, pushed = a, min(least_a, least_b)
    for node, change in ((source, pushed), (sink, -pushed)):
        while node != apex:
            flow[at + node] += -change if node < m else change
            node = int(np.int64(parent[at + node]))

    # Hang the part that was cut off from the new arc, reversing the path up to the cut.
    node, above, leaving = source, sink, leaving_a
    if least_b <= least_a:
        node, above, leaving = sink, source, leaving_b
    while above != leaving:
        former_parent, former_flow = int(np.int64(parent[at + node])), flow[at + node]
        parent[at + node], flow[at + node] = above, pushed
        node, above, pushed = former_parent, node, former_flow


@subroutine
def _optimise(
    laws: Laws,
    trees: Trees,
    problem: _Problem,
    ground: Floats,
    p: float,
    distance: float,
    scratch: Scratch,
) -> float:
    """Pivot from a plan of `distance` to an optimal one. Returns W_p, or inf if it never ends.

    For p > 1, costs are in units of the current plan's, and are set again whenever it has
    fallen far. They therefore stay in range however large p is.
    """
    sources, sinks, m, n, _ = problem
    while distance > 0:
        for i in range(m):
            for j in range(n):
                length = ground[laws.point[_up(sources + i)], laws.point[_up(sinks + j)]]
                if p != 1:
                    length = min(_power(length / distance, p), _COST_CAP)
                scratch.cost[_up(i * n + j)] = length
        row, pivots = 0, 0
        while True:
            error = _set_potentials(trees, problem, scratch)
            source, sink, row = _entering_arc(problem, scratch, row, error)
            if source < 0:
                break
            if pivots > 1000 + 100 * m * n:
                return np.inf
            _pivot(trees, problem, scratch.depth, source, sink)
            pivots += 1
        if pivots == 0:
            break
        before, distance = distance, _plan_distance(laws, trees, problem, ground, p)
        if p == 1 or _power(distance / before, p) > 0.01:
            break
    return distance


@compiled
def maximise(
    laws: Laws,
    trees: Trees,
    ground: Floats,
    p: float,
    immediate: Floats,
    weight: float,
    improve: bool,
    scratch: Scratch,
    choice: Choice,
) -> None:
    """For each pair, the largest over actions of `immediate + weight * W_p(ground)`.

    A stored plan bounds its W_p from above. So only the action with the largest bound is
    optimised, then the next, until an optimised one leads. Without `improve`, the stored
    plans stand in for optimal ones.
    """
    pairs, actions = immediate.shape
    distance, bound, offset, exact = scratch[5:]
    at = 0
    for pair in range(pairs):
        for action in range(actions):
            problem = _problem(laws, trees, pair, action, actions, at)
            distance[action] = _plan_distance(laws, trees, problem, ground, p)
            bound[action] = immediate[pair, action] + weight * distance[action]
            offset[action], exact[action] = at, not improve or min(problem.m, problem.n) == 1
            at += problem.m + problem.n
        while True:
            best = 0
            for action in range(1, actions):
                best = action if bound[action] > bound[best] else best
            if exact[best]:
                break
            problem = _problem(laws, trees, pair, best, actions, offset[best])
            least = _optimise(laws, trees, problem, ground, p, distance[best], scratch)
            bound[best], exact[best] = immediate[pair, best] + weight * least, True
        choice.value[pair], choice.action[pair] = bound[best], best
        choice.offset[pair] = offset[best]


@compiled
def differentiate(
    laws: Laws,
    trees: Trees,
    actions: int,
    ground: Floats,
    p: float,
    choice: Choice,
    pair_of: NDArray[np.int32],
    row_start: Integers,
    column: NDArray[np.uint32],
    slope: Floats,
) -> None:
    """Fill a sparse matrix: the slope of each chosen plan's distance in each pair's distance.

    That is flow * (ground / distance)^(p - 1). By Hölder's inequality a row sums to at most 1.
    `pair_of` numbers the pairs of points, and is negative where the distance is fixed at zero.
    Filling begins at `row_start[0]`.
    """
    filled, least_flow = row_start[0], _DUST if p == 1 else 0
    for pair in range(len(trees.first)):
        problem = _problem(laws, trees, pair, choice.action[pair], actions, choice.offset[pair])
        distance = 0.0 if p == 1 else _plan_distance(laws, trees, problem, ground, p)
        for node in range(1, problem.m + problem.n):
            arc, flow = _arc(laws, trees, problem, node), trees.flow[problem.at + node]
            if flow > least_flow and pair_of[arc] >= 0:
                stretch = (ground[arc] / distance) ** (p - 1) if distance > 0 else 1.0
                column[filled], slope[filled] = pair_of[arc], flow * _UNIT * stretch
                filled += 1
        row_start[pair + 1] = filled
