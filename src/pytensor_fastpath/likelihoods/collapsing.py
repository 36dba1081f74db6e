"""Rules that put fewer rows, with weights, under the sums over constant data."""

from collections.abc import Iterator

import numpy as np
from pytensor.graph.basic import Variable

from pytensor_fastpath.likelihoods import costs
from pytensor_fastpath.likelihoods.degrees import Polynomials
from pytensor_fastpath.likelihoods.groups import Array, Groups, padded_length
from pytensor_fastpath.likelihoods.moments import Simplices
from pytensor_fastpath.likelihoods.regions import Region, regions
from pytensor_fastpath.likelihoods.rows import Data, union
from pytensor_fastpath.rewriting.remarks import Fired
from pytensor_fastpath.rewriting.rule import Context, Stage, graph_rule


@graph_rule("likelihoods", Stage.CANONICAL)
def collapse_rows(context: Context) -> Iterator[tuple[Variable, Fired]]:
    """sum(f(data)) -> sum(counts * f(distinct rows of data))"""
    for region in regions(context):
        groups = region.rows.groups(region.data)
        if groups and region.gains_from(len(groups.first)):
            yield _collapsed(region, groups)


def _collapsed(region: Region, groups: Groups) -> tuple[Variable, Fired]:
    message = (
        f"{len(groups.first):,} of the {region.rows.length:,} rows are distinct, "
        "and each is computed once and counted"
    )
    return region.replaced(lambda data: data.table[groups.first], groups.counts, message)


@graph_rule("likelihoods", Stage.CANONICAL)
def sufficient_statistics(context: Context) -> Iterator[tuple[Variable, Fired]]:
    """sum(quadratic(data)) -> the same over a few rows of equal means and covariances

    The coefficients may depend on other data, such as a group's label, in any way.
    """
    for region in regions(context):
        if (split := _grouped_polynomial(region)) is None:
            continue
        groups, linear, quadratic = split
        columns, places = _distinct_columns(quadratic)
        length = int(np.minimum(groups.counts, len(columns) + 1).sum())
        is_quick = region.rows.length * len(columns) ** 2 <= costs.MAX_FACTORISED
        if not (is_quick and region.gains_from(length)):
            continue
        # Identical rows are the data's own, so they win a tie.
        identical = region.rows.groups(region.data) if context.runs("collapse_rows") else None
        if identical and padded_length(len(identical.first)) <= padded_length(length):
            continue
        if outcome := _summarised(region, groups, linear, columns, places):
            yield outcome


def _grouped_polynomial(region: Region) -> tuple[Groups, list[Data], list[Data]] | None:
    """Groups within which the region is at most quadratic; its linear and its quadratic data."""
    rows, polynomials = region.rows, Polynomials(region.steps)
    keys = polynomials.nonlinear
    while (free := rows.members(region.data & ~keys)) and (groups := rows.groups(keys)):
        if not_finite := union(x for x in free if not np.isfinite(x.table).all()):
            keys |= not_finite
            continue
        varying = union(x for x in free if not groups.agree_on(x.table))
        if not (cubic := polynomials.of_degree(3, varying)):
            # A single mean would become a literal in the compiled code, which a refit cannot reuse.
            quadratic = polynomials.of_degree(2, varying) if len(groups.first) > 1 else varying
            split = groups, rows.members(varying & ~quadratic), rows.members(quadratic)
            return split if varying else None
        # As in an interaction with a treatment: group by the factor with the fewest levels.
        levels = {x.data: len(g.first) for x in rows.members(cubic) if (g := rows.groups(x.data))}
        keys |= min(levels, key=levels.__getitem__, default=cubic)
    return None


def _distinct_columns(members: list[Data]) -> tuple[list[Array], dict[Data, list[int]]]:
    """And where each member's columns are among them. A gradient holds its matrix once more."""
    numbers: dict[bytes, int] = {}
    places = {
        x: [numbers.setdefault(c.astype("float64").tobytes(), len(numbers)) for c in x.table.T]
        for x in members
    }
    return [np.frombuffer(column) for column in numbers], places


def _summarised(
    region: Region,
    groups: Groups,
    linear: list[Data],
    columns: list[Array],
    places: dict[Data, list[int]],
) -> tuple[Variable, Fired] | None:
    simplices = Simplices(groups, len(columns))
    with np.errstate(all="ignore"):
        tables = {x: simplices.with_means(x.table) for x in linear}
        if columns:
            corners = simplices.with_covariances(np.stack(columns, axis=1))
            tables |= {x: corners[:, numbers] for x, numbers in places.items()}
    if not all(np.isfinite(table).all() for table in tables.values()):
        return None
    within = f" within each of {len(groups.first):,} groups" if len(groups.first) > 1 else ""
    message = (
        f"the sums are at most quadratic in the data{within}, "
        f"so {len(simplices.rows):,} weighted rows stand for all {region.rows.length:,}"
    )
    return region.replaced(
        lambda x: tables[x] if x in tables else x.table[simplices.rows], simplices.weights, message
    )
