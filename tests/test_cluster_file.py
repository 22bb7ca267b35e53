from pathlib import Path

import yaml


def test_cluster_yaml_fits_rays_schema():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((Path(__file__).parents[1] / "cluster.yaml").read_text()))
    validate_config(config)
    commands = config["head_setup_commands"] + config["worker_setup_commands"]
    assert [command for command in commands if "ray==" in command or "]==" in command]
    assert not any("latest" in command for command in commands)  # Ray's defaults install a nightly.
