"""Log-density and gradient of models that Bambi and pymc-marketing build, on simulated data."""

from functools import partial

import numpy as np
import pandas as pd
from catalogue import gradient_graph
from timing import assert_agree, compiled_call, heading, labels, microseconds, normal, row

import pytensor_fastpath as fastpath


def formula(text, family="gaussian", rows=5000):
    import bambi

    x, z, y = normal(3, rows)
    data = {"x": x, "z": z, "y": y, "yes": labels(rows, 2), "count": labels(rows, 20)}
    data["group"] = pd.Categorical(labels(rows, 100))
    model = bambi.Model(text, pd.DataFrame(data), family=family)
    model.build()
    return model.backend.model


def media_mix(regions, weeks=156, channels=5):
    from pymc_marketing.mmm import MMM, GeometricAdstock, LogisticSaturation

    names = [f"channel{n}" for n in range(channels)]
    dates = pd.date_range("2020-01-06", periods=weeks, freq="W-MON")
    index = pd.MultiIndex.from_product([dates, range(regions)], names=["date", "region"])
    spend = pd.DataFrame(abs(normal(len(index), channels)), index, names).reset_index()
    model = MMM(
        date_column="date",
        channel_columns=names,
        target_column="y",
        dims=("region",) * (regions > 1),
        adstock=GeometricAdstock(l_max=8),
        saturation=LogisticSaturation(),
        yearly_seasonality=2,
    )
    model.build_model(spend, pd.Series(5 + normal(len(index)), name="y"))
    return model.model


def lifetime_value(name, customers=5000):
    from pymc_marketing import clv

    frequency, age = labels(customers, 8), 20.0 + labels(customers, 30)
    data = {"customer_id": np.arange(customers), "frequency": frequency, "T": age}
    data["recency"] = (frequency > 0) * (1.0 + labels(customers, 19))
    model = getattr(clv, name)()
    model.build_model(pd.DataFrame(data))
    return model.model


MODELS = {
    "bambi": {
        "`y ~ x + group`": partial(formula, "y ~ x + group"),
        "`y ~ x + (x\\|group)`": partial(formula, "y ~ x + (x|group)"),
        "`yes ~ x + z + (1\\|group)`, Bernoulli": partial(
            formula, "yes ~ x + z + (1|group)", "bernoulli"
        ),
        "`count ~ bs(x, df=10)`, negative binomial": partial(
            formula, "count ~ bs(x, df=10)", "negativebinomial"
        ),
    },
    "marketing": {
        "`MMM`, 156 weeks x 5 channels": partial(media_mix, 1),
        "`MMM`, the same in 20 regions": partial(media_mix, 20),
        "`BetaGeoModel`, 5000 customers": partial(lifetime_value, "BetaGeoModel"),
        "`ParetoNBDModel`, 5000 customers": partial(lifetime_value, "ParetoNBDModel"),
    },
}


def run(library):
    heading("Value and gradient on Numba, microseconds", "model", "stock", "plugin", "speed-up")
    for name, build in MODELS[library].items():
        with fastpath.disabled():
            model = build()
            point = model.initial_point(random_seed=0)
        graph = partial(gradient_graph, model, point)
        calls = [compiled_call(graph, "numba", plugin) for plugin in (False, True)]
        assert_agree(calls)
        stock, ours = microseconds(calls)
        row(name, stock, ours, stock / ours)


if __name__ == "__main__":
    import argparse

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=MODELS)
    run(parser.parse_args().library)
