"""On the PYTHONPATH of test clusters that have no GPU. It gives each tuning process the simulated one.

It also serves `stalling_workers`.
"""

import os
import sys
import time


def _simulate_a_gpu():
    if "raycompile.inductor.worker.timing" in sys.modules:
        sys.path.append(os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)))
        from tests.support import fake_timing

        fake_timing.take_over()


os.register_at_fork(after_in_child=_simulate_a_gpu)

if os.path.isdir(stalled := os.environ.get("TEST_STALLED", "")) and "default_worker.py" in str(sys.orig_argv):
    os.mkdir(os.path.join(stalled, str(os.getpid())))
    time.sleep(120)
    os._exit(0)
