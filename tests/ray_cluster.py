"""A real Ray cluster on this machine, which talks to nothing else. Import this before Ray."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import psutil

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # also on Linux, this keeps every process on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_TOKEN": secrets.token_hex(16),  # else Ray writes one into the home folder
    "RAY_worker_niceness": "0",  # at Ray's 15, other tests would starve the trials
    "RAY_memory_monitor_refresh_ms": "0",
}


@contextlib.contextmanager
def two_nodes(*nodes: dict[str, Any]) -> Iterator[Any]:
    """Each node has one CPU, and these arguments of `add_node`. The first is the head."""
    older = set(psutil.Process().children(recursive=True))
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder,  # short, since it holds sockets
        mock.patch.dict(os.environ, _ENVIRONMENT, RAY_TMPDIR=folder),
    ):
        from ray.cluster_utils import Cluster

        cluster, (head, worker) = Cluster(shutdown_at_exit=False), nodes or ({}, {})
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        try:
            # Even with the dashboard and statistics off, its process asks the clouds' metadata addresses where it is.
            with mock.patch("ray._private.node.Node.start_api_server"):
                cluster.add_node(include_dashboard=False, no_monitor=True, _system_config=quick, **head)
            cluster.add_node(**worker)
            yield cluster
        finally:
            started = set(psutil.Process().children(recursive=True)) - older
            cluster.shutdown()
            for process in started:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(list(started), timeout=5)
