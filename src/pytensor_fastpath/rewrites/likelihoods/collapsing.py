"""Rules that replace the rows of constant data in a sum by fewer, weighted rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pytensor_fastpath.blocks import Array, fingerprint, flat_blocks
from pytensor_fastpath.rewrites.framework.remarks import Fired
from pytensor_fastpath.rewrites.framework.rule import Context, Stage, graph_rule
from pytensor_fastpath.rewrites.likelihoods import costs
from pytensor_fastpath.rewrites.likelihoods.degrees import Polynomials
from pytensor_fastpath.rewrites.likelihoods.groups import RowGroups, padded_length
from pytensor_fastpath.rewrites.likelihoods.moments import Columns, Simplices
from pytensor_fastpath.rewrites.likelihoods.regions import RowRegion, regions
from pytensor_fastpath.rewrites.likelihoods.rows import Data, DataSet, union


@graph_rule("likelihoods", Stage.CANONICAL)
def collapse_rows(context: Context) -> Iterator[tuple[Variable, Fired]]:
    """sum(f(data)) -> sum(counts * f(distinct rows of data))"""
    for region in regions(context):
        groups = region.rows.groups(region.data)
        if groups and region.gains_from(len(groups.first)):
            yield _collapsed(region, groups)


def _collapsed(region: RowRegion, groups: RowGroups) -> tuple[Variable, Fired]:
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
        polynomials = Polynomials(region.steps)
        if (split := _grouped_polynomial(region, polynomials)) is None:
            continue
        groups, varying = split
        columns, places = _distinct_columns(region, polynomials, groups, varying)
        fewest = np.minimum(groups.counts, columns.dimension + 1)
        is_quick = region.rows.length * columns.dimension**2 <= costs.MAX_FACTORISED
        if is_quick and _pays(int(fewest.sum()), region, context):
            simplices = Simplices(groups, columns)
            if _pays(int(simplices.sizes.sum()), region, context):
                yield _summarised(region, simplices, places)


def _pays(length: int, region: RowRegion, context: Context) -> bool:
    if not region.gains_from(length):
        return False
    # `collapse_rows` keeps the data's exact values, so it wins a tie.
    identical = region.rows.groups(region.data) if context.runs("collapse_rows") else None
    return not identical or padded_length(length) < padded_length(len(identical.first))


def _grouped_polynomial(
    region: RowRegion, polynomials: Polynomials
) -> tuple[RowGroups, DataSet] | None:
    """Groups within which the region is at most quadratic, and the data that varies in them."""
    rows, keys = region.rows, polynomials.nonlinear
    while (ungrouped := rows.members(region.data & ~keys)) and (groups := rows.groups(keys)):
        if not_finite := union(x for x in ungrouped if not _is_finite(x.table)):
            keys |= not_finite
            continue
        varying = union(x for x in ungrouped if not groups.agree_on(x.table))
        if not (cubic := polynomials.of_degree(3, varying)):
            return (groups, varying) if varying else None
        # As in an interaction with a treatment: group by the factor with the fewest levels.
        levels = {x.data: len(g.first) for x in rows.members(cubic) if (g := rows.groups(x.data))}
        keys |= min(levels, key=levels.__getitem__, default=cubic)
    return None


def _is_finite(table: Array) -> bool:
    return all(np.isfinite(block).all() for block in flat_blocks(table))


def _distinct_columns(
    region: RowRegion, polynomials: Polynomials, groups: RowGroups, varying: DataSet
) -> tuple[Columns, dict[Data, list[int]]]:
    """The distinct columns, and each constant's indices into them. A gradient repeats columns."""
    unique: dict[Any, tuple[int, Array]] = {}
    quadratic, members = polynomials.of_degree(2, varying), region.rows.members
    places = {
        x: [unique.setdefault(fingerprint(c, "float64"), (len(unique), c))[0] for c in x.table.T]
        for x in (*members(quadratic), *members(varying & ~quadratic))
    }

    def column_numbers(data: DataSet) -> list[int]:
        return sorted({number for x in members(data) for number in places[x]})

    count = len(column_numbers(quadratic))
    # A single mean would become a literal in the compiled code, which a refit cannot reuse.
    dimension = count if len(groups.first) > 1 else len(unique)
    # A predictor is only ever multiplied. If all the data is, any of it may be the response.
    responses = column_numbers(quadratic & polynomials.unscaled or quadratic)
    return Columns([column for _, column in unique.values()], dimension, count, responses), places


def _summarised(
    region: RowRegion, simplices: Simplices, places: dict[Data, list[int]]
) -> tuple[Variable, Fired]:
    rows, table, weights = simplices.weighted_rows()
    within = f" within each of {count:,} groups" if (count := len(simplices.sizes)) > 1 else ""
    message = (
        f"the sums are at most quadratic in the data{within}, "
        f"so {len(rows):,} weighted rows stand for all {region.rows.length:,}"
    )
    return region.replaced(
        lambda x: table[:, places[x]] if x in places else x.table[rows], weights, message
    )
