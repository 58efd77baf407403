"""Costs that are linear in a few counts, and how they are fitted to timings.

A *cost* gives the seconds for one of each *term*, such as a frame, a byte or a multiplication.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import nnls

Terms = Mapping[str, float]  # how many there are of each
Cost = Mapping[str, float]  # the seconds for one of each


def seconds_for(cost: Cost, terms: Terms) -> float:
    return sum(seconds * terms.get(term, 0) for term, seconds in cost.items())


def fit(timings: Sequence[tuple[Terms, float]], *, relative: bool = True) -> Cost:
    """The cost that explains the timings best, by least squares with no negative coefficient.

    With `relative`, an error counts in proportion to the timing, so short timings matter as much as
    long ones. That suits medians. It would bias a fit to single timings towards the quick ones.
    """
    names = list(dict.fromkeys(name for terms, _ in timings for name in terms))
    counts = np.array([[terms.get(name, 0) for name in names] for terms, _ in timings], float)
    seconds = np.array([max(seconds, 1e-7) for _, seconds in timings])
    if relative:
        counts, seconds = counts / seconds[:, None], np.ones_like(seconds)
    scales = np.maximum(np.linalg.norm(counts, axis=0), 1e-30)
    coefficients, _ = nnls(counts / scales, seconds, maxiter=100 * len(names))
    return {name: float(each) for name, each in zip(names, coefficients / scales, strict=True)}
