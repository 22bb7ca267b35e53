# A head, a GPU node to run on, and build nodes that come and go with demand, for Ray's launcher on AWS.
#
# Before you use it:
#   - Run `ray up` from the root of raycompile's checkout, which is copied to each node and installed.
#   - Pin the versions below to those of the machines that will compile.
#   - Create a token with `ray get-auth-token --generate`. It is copied to every node.
#   - Name a security group that admits only your own network, and its own members.
#   - Name one Ubuntu image with NVIDIA's driver for all nodes, so that they have the same C library.
cluster_name: raycompile
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # To keep builds off the GPU nodes, add {raycompile_builder: 1} here and to the builders.
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.xlarge
      ImageId: &image ami-REPLACE-ME
      SecurityGroupIds: &groups [sg-REPLACE-ME]
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  builder:
    min_workers: 0
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: c7i.8xlarge
      ImageId: *image
      SecurityGroupIds: *groups
      BlockDeviceMappings: *disk
  gpu:
    min_workers: 1
    max_workers: 4
    # To set GPUs aside for tuning, add a node type like this one with {raycompile_tuning_gpu: 1}.
    resources: {}
    node_config:
      InstanceType: g6e.4xlarge
      ImageId: *image
      SecurityGroupIds: *groups
      BlockDeviceMappings: *disk

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/raycompile: .
rsync_exclude: ["**/.git", "**/.venv"]

setup_commands:
  - sudo apt-get update && sudo apt-get install -y g++ python3-venv
  - python3 -m venv ~/uv && ~/uv/bin/pip install uv
  - ~/uv/bin/uv venv --allow-existing --python 3.12.3 ~/env
  - ~/uv/bin/uv pip install --python ~/env 'ray[default,client]==2.61.0' torch==2.14.1 boto3 ~/raycompile
  - grep -q env/bin/activate ~/.bashrc || echo '. ~/env/bin/activate' >>~/.bashrc
  # For your own programs on the node. Before Ray 2.61, they send no token without it.
  - grep -q RAY_AUTH_MODE ~/.bashrc || echo 'export RAY_AUTH_MODE=token' >>~/.bashrc
head_setup_commands: []
worker_setup_commands: []

# A node's Ray is started only once. To apply a change, replace the node.
head_start_ray_commands:
  - pgrep -x raylet || (ulimit -n 65536; RAY_AUTH_MODE=token ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml)
worker_start_ray_commands:
  - pgrep -x raylet || (ulimit -n 65536; RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379)
