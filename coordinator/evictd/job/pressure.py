"""What the hosts have left, and what to cut when one runs short."""

from collections.abc import Iterable

from evictd.config import Config
from evictd.job.roster import Host
from evictd_core.accounting import target_from_hosts
from evictd_core.footprint import usable
from evictd_core.units import format_size


def shortfall(host: Host, config: Config) -> int:
    """The bytes that the host must get back; 0 or less if it is fine."""
    if not host.total:
        return 0
    return max(host.used - usable(host.total, config.reserved), int(host.total * config.min_free) - host.free)


def describe_pressure(host: Host, config: Config) -> str:
    limit = usable(host.total, config.reserved)
    if host.used > limit:
        return f"host {host.name} uses {format_size(host.used)} > usable {format_size(limit)}"
    return f"host {host.name} has {format_size(host.free)} free < {format_size(host.total * config.min_free)}"


def automatic_target(hosts: Iterable[Host], config: Config) -> int:
    """The usable DDR that static tables, dense layers and inputs leave, for one replica of the model."""
    return target_from_hosts(
        (
            usable(host.total, config.reserved) - sum(w.footprint.ddr.total for w in host.workers.values()),
            [w.holding.most_replicas for w in host.workers.values()],
        )
        for host in hosts
    )
