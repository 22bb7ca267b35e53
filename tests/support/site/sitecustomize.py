"""On the PYTHONPATH of test clusters that have no GPU. It gives each tuning process the simulated one."""

import os
import sys


def _simulate_a_gpu():
    if "raycompile.workers.timing" in sys.modules:
        sys.path.append(os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)))
        from tests.support import fake_timing

        fake_timing.take_over()


os.register_at_fork(after_in_child=_simulate_a_gpu)
