import socket
import sys
import warnings

import pytest


@pytest.fixture(scope="session")
def cluster():
    """Two nodes, to which this process is connected. A worker finds its node's name in $NODE."""
    if sys.platform != "linux" or [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("testbed: Ray probes the network, so it runs only where loopback is the one interface")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Ray's own, as it starts and stops
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        utilities = pytest.importorskip("ray.cluster_utils", reason="testbed: ray is not installed")
        import ray

        cluster = utilities.Cluster()
        try:
            for name in "ab":
                patch.setenv("NODE", name)
                cluster.add_node(
                    num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False, object_store_memory=80 << 20
                )
            ray.init(cluster.address, log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.fixture
def ingest(cluster):
    from cleanstop.integrations.ray import ingest

    return ingest
