"""How many cores this process may use, within its affinity mask and its container's quota."""

import loky


def usable_cores() -> int:
    return loky.cpu_count()


def compute_cores() -> int:
    """Physical cores only: a second thread on a core slows matrix products down."""
    return loky.cpu_count(only_physical_cores=True)
