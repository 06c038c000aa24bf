"""PromQL expressions.

Every gateway replica is scraped. What a replica did itself is summed. What all of them report
alike (limits, GPU counts, the servers' `nv_*` series) goes through `max` first.
"""

from generator.parts import Variable

NAMESPACE = 'namespace=~"$namespace"'


def select(name: str, *variables: str, where: str = "") -> str:
    """A series, narrowed to the chosen values of these variables."""
    matchers = [NAMESPACE, *(f'{label}=~"${label}"' for label in variables), where]
    return f"{name}{{{', '.join(filter(None, matchers))}}}"


def gateway(name: str, *variables: str, where: str = "") -> str:
    return select(f"tidegate_{name}", "job", *variables, where=where)


def rate(series: str) -> str:
    return f"rate({series}[$__rate_interval])"


def increase(series: str) -> str:
    return f"increase({series}[$__range])"


def total(expression: str, by: str = "") -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def highest(expression: str, by: str = "") -> str:
    return f"max by ({by}) ({expression})" if by else f"max({expression})"


def once(expression: str, identity: str, by: str = "") -> str:
    """Adds up things that every replica reports, counting each `identity` once."""
    return total(highest(expression, identity), by)


def ratio(part: str, whole: str) -> str:
    """Leaves a gap where the whole is zero."""
    return f"{part} / ({whole} > 0)"


def quantile(level: float, buckets: str, by: str = "") -> str:
    return f"histogram_quantile({level}, {total(rate(buckets), f'le, {by}' if by else 'le')})"


def percentiles(buckets: str) -> dict[str, str]:
    return {f"p{level}": quantile(level / 100, buckets) for level in (50, 90, 99)}


def which_gateway() -> list[Variable]:
    return [
        Variable("namespace", "tidegate_gpus"),
        Variable("job", select("tidegate_gpus"), single=True),
    ]
