"""Ray Serve: `raycompile run python with_ray_serve.py`.

This starts its own Ray, whose workers inherit the variable. On a running cluster, give the deployment
`ray_actor_options={"runtime_env": {"env_vars": {"RAYCOMPILE_ENABLE": "1"}}}`.
"""

import os

os.environ.setdefault("RAY_AUTH_MODE", "token")  # Off by default before Ray 2.61, and read on import.

import torch
from ray import serve


@serve.deployment(ray_actor_options={"num_cpus": 0.25})  # Builds need the cluster's other CPUs.
class Model:
    def __init__(self):
        self.layers = torch.compile(torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.Softmax(-1)))
        self([0.0] * 64)  # Compile before the replica reports that it is ready.

    def __call__(self, features):
        with torch.no_grad():
            return self.layers(torch.tensor(features)).argmax().item()


print("Class:", serve.run(Model.bind(), route_prefix=None).remote([0.5] * 64).result())
serve.shutdown()
