"""The weights of the built-in votes. benchmarks/fit_weights.py writes this file."""

VOTE_WEIGHTS = (
    (
        "shock",
        {
            "routine_jump": 0.691,
            "routine_step": 0.835,
            "rms_level": 0.512,
            "rms_roughness": 0.057,
            "metric_count": 0.166,
            "long_step": -0.188,
            "short_step": -0.498,
            "few_windows": 0.218,
            "few_days": -1.569,
            "warm_up": -1.681,
            "heaviness": -0.907,
            "bias": 2.126,
        },
    ),
    (
        "burst",
        {
            "routine_all": 0.095,
            "routine_jump": 0.24,
            "recent_all": 0.841,
            "recent_jump": 0.141,
            "record_level": 0.108,
            "metric_count": 0.361,
            "long_step": -0.148,
            "short_step": -0.028,
            "few_windows": 0.23,
            "few_days": -0.725,
            "bias": 1.343,
        },
    ),
    (
        "record",
        {
            "record_all": 1.26,
            "record_level": 1.466,
            "record_jump": 0.486,
            "metric_count": 0.334,
            "long_step": 0.015,
            "few_windows": -1.287,
            "few_days": -0.479,
            "warm_up": -0.007,
            "heaviness": -1.447,
            "bias": 1.97,
        },
    ),
    (
        "record",
        {
            "excess_2": 0.269,
            "largest_record": 2.368,
            "warm_up": -0.532,
            "heaviness": -0.841,
            "bias": 0.66,
        },
    ),
    (
        "range",
        {
            "excess_2": 0.374,
            "excess_16": 1.426,
            "metric_count": -0.548,
            "warm_up": -0.171,
            "bias": -0.619,
        },
    ),
    (
        "drift",
        {
            "excess_16": 0.781,
            "excess_64": 0.255,
            "longest_excursion": 0.564,
            "metric_count": -0.666,
            "few_days": -0.32,
            "heaviness": -0.84,
            "bias": -0.333,
        },
    ),
    (
        "stuck",
        {"excess_constancy": 1.515, "metric_count": -0.513, "warm_up": -0.008, "bias": 0.587},
    ),
    (
        "correlation",
        {
            "excess_correlation": 1.799,
            "metric_count": -2.118,
            "few_days": -0.458,
            "warm_up": -0.003,
            "bias": 0.947,
        },
    ),
)
