"""Ray's real autoscaler, with a provider that starts nodes on this machine."""

import json

import pytest

from tests.support.cluster import eventually, free_port
from tests.support.tiny_jobs import answer

HEAD = "f" * 51 + "00000"  # The id that the provider expects of the head.


@pytest.mark.slow
def test_demand_adds_a_node_which_leaves_when_idle(tiny_jobs, new_cluster, tmp_path):
    port = free_port()
    provider = {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "gcs_address": f"127.0.0.1:{port}",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    }
    builder = {"resources": {"CPU": 2, "object_store_memory": 10**8}, "node_config": {}, "max_workers": 1}
    config = {
        "cluster_name": "test",
        "max_workers": 1,
        "idle_timeout_minutes": 0.05,
        "provider": provider,
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {}, "node_config": {}, "max_workers": 0},
            "builder": builder,
        },
    }
    for commands in (
        "initialization",
        "setup",
        "head_setup",
        "worker_setup",
        "head_start_ray",
        "worker_start_ray",
    ):
        config[f"{commands}_commands"] = []
    config |= {"auth": {}, "file_mounts": {}, "cluster_synced_files": [], "upscaling_speed": 1}
    (file := tmp_path / "autoscaling.yaml").write_text(json.dumps(config))
    env = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1", "RAY_enable_autoscaler_v2": "1"}
    env |= dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), HEAD)
    cluster = new_cluster(0, f"--autoscaling-config={file}", env=env, port=port)
    tiny_jobs.address = cluster.address

    def nodes():
        return len(cluster.processes("--raylet_socket_name"))

    assert nodes() == 1
    assert (answer(tiny_jobs.submit(7)), nodes()) == (7, 2)
    eventually(lambda: nodes() == 1, 120)
