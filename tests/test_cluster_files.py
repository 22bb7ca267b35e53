import re
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[1]


def test_cluster_yaml_fits_rays_schema():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    commands = config["head_setup_commands"] + config["worker_setup_commands"]
    assert [command for command in commands if "ray==" in command or "]==" in command]
    assert not any("latest" in command for command in commands)  # Ray's defaults install a nightly.
    assert config["file_mounts"]["~/raycompile"] == "."
    assert [command for command in commands if "pip install" in command and "~/raycompile" in command]
    starts = config["head_start_ray_commands"] + config["worker_start_ray_commands"]
    assert all("RAY_AUTH_MODE=token ray start" in command for command in starts)
    assert [command for command in commands if "export RAY_AUTH_MODE=token" in command]  # For drivers.
    # Without a group of our choosing, Ray makes one that admits SSH from anywhere.
    assert all(kind["node_config"]["SecurityGroupIds"] for kind in config["available_node_types"].values())


def test_each_recipe_that_starts_ray_turns_authentication_on():
    """Before Ray 2.61 it is off by default."""
    recipes = [file.read_text() for it in ("py", "sh", "sbatch") for file in ROOT.glob(f"examples/**/*.{it}")]
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        recipes += re.findall(r"(?s)```\w*\n(.*?)```", page.read_text())
    starting = [recipe for recipe in recipes if re.search(r"ray start|ray\.init\(|serve\.run\(", recipe)]
    assert len(starting) >= 7
    assert [recipe for recipe in starting if not re.search(r'RAY_AUTH_MODE(=|", ")token', recipe)] == []


def test_kuberay_yaml_means_the_same_to_rays_autoscaler():
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    cluster, *_ = yaml.safe_load_all((ROOT / "kuberay.yaml").read_text())
    assert cluster["spec"]["authOptions"] == {"mode": "token"}
    cluster["metadata"]["namespace"] = "default"
    kinds = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    sizes = {
        name: (kind["resources"]["CPU"], kind["resources"].get("GPU", 0), kind["min_workers"])
        for name, kind in kinds.items()
    }
    assert sizes == {"headgroup": (0, 0, 0), "builder": (16, 0, 0), "gpu": (12, 1, 1)}
    assert (
        re.search(r"ray\[.*\]==([\d.]+)", (ROOT / "cluster.yaml").read_text())[1]
        == cluster["spec"]["rayVersion"]
    )


@pytest.mark.slow
def test_kuberay_yaml_fits_the_schemas_of_kubernetes():
    """Those cover all but the few fields that are KubeRay's own."""
    import kubernetes_validate

    cluster, *others = yaml.safe_load_all((ROOT / "kuberay.yaml").read_text())
    groups = [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **it["template"]} for it in groups
    ]
    for document in (*pods, *others):
        kubernetes_validate.validate(document, "1.34", strict=True)
    pods[0]["spec"]["containers"][0]["volumeMount"] = []
    with pytest.raises(kubernetes_validate.ValidationError, match="volumeMount"):
        kubernetes_validate.validate(pods[0], "1.34", strict=True)
