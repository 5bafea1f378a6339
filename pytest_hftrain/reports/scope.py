"""Says in a few words what a run without failures has proved, and what it has not."""

from pytest_hftrain.core.finding import Outcome
from pytest_hftrain.engine.catalog import CHECKS
from pytest_hftrain.reports.run import SetupResult


def lines(setup: SetupResult) -> list[tuple[str, str]]:
    """Return the labelled lines; none where a check has failed, or there is nothing to list."""
    found = {name: verdict.finding for name, verdict in setup.verdicts.items()}
    if any(one.outcome in (Outcome.FAILED, Outcome.ERRORED) for one in found.values()):
        return []
    checks = [(check, found[name]) for name, check in CHECKS.items() if name in found]
    proved = [c.proves for c, one in checks if c.has_proved(one)]
    left_open = [c.leaves_open for c, one in checks if c.leaves_open and c.is_idle(one)]
    unproved = ["that the model will be good", *left_open]
    return [("proved", "; ".join(proved)), ("unproved", "; ".join(unproved))] if proved else []
