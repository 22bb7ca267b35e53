"""On the PYTHONPATH of test clusters that have no GPU. It gives each tuning process the simulated one.

It also serves `stalling_workers` and `padded_results`.
"""

import os
import sys
import time


def _simulate_a_gpu():
    if "raycompile.tuning.actor.timing" in sys.modules:
        sys.path.append(os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)))
        from tests.support import fake_timing

        fake_timing.take_over()


def _pad_results():
    if handler := sys.modules.get("raycompile.graph.actor.handler"):
        padding, pack = os.urandom(int(os.environ["TEST_PADDING"])), handler.archive.pack
        handler.archive.pack = lambda files: pack({name: it + padding for name, it in files.items()})


if "cuDeviceGetName" in str(sys.orig_argv):  # A tuning actor asks for its GPU's model.
    print(os.environ.get("TEST_GPU_MODEL", "NVIDIA H100 80GB HBM3"), flush=True)
    os._exit(0)

os.register_at_fork(after_in_child=_simulate_a_gpu)
if "TEST_PADDING" in os.environ:
    os.register_at_fork(after_in_child=_pad_results)

if os.path.isdir(stalled := os.environ.get("TEST_STALLED", "")) and "default_worker.py" in str(sys.orig_argv):
    os.mkdir(os.path.join(stalled, str(os.getpid())))
    time.sleep(120)
    os._exit(0)
