import contextlib
import threading

from raycompile.compilation.compilation import Compilation, FeatureState
from raycompile.jobs.protocol import Priority
from raycompile.settings import Settings
from tests.support.cluster import eventually
from tests.support.tiny_jobs import answer


class Closable(FeatureState):
    is_closed = False

    def close(self):
        self.is_closed = True


def test_it_stays_open_until_its_last_user_lets_go(tiny_jobs, cluster):
    compilation = Compilation(Settings(address=cluster.address, fallback=False, store_mode="off"))

    def submit(number, fault):
        request = tiny_jobs.request(tiny_jobs.job(number, fault))
        return compilation.builds.submit(request.job, request.destination, Priority.NEEDED, False)

    later_user = contextlib.ExitStack()
    with compilation.kept_open():  # The backend's call.
        state, outliving = compilation.state(Closable), submit(1, tiny_jobs.at_gate)
        later_user.enter_context(compilation.kept_open())
    tiny_jobs.open_gate()
    assert answer(outliving) == 1
    assert compilation.state(Closable) is state
    assert not state.is_closed

    unwanted = submit(2, "sleep 2")
    (thread := threading.Thread(target=later_user.close)).start()
    thread.join()
    assert state.is_closed
    assert eventually(unwanted.cancelled)


def test_a_graph_takes_over_the_idle_work_and_does_it_only_while_it_waits():
    outer, done = Compilation(Settings()), []
    outer.idle_work += [lambda number=number: done.append(number) for number in range(3)]
    inner = outer.for_one_graph()
    outer.do_idle_work(until=lambda: False)
    inner.do_idle_work(until=lambda: len(done) == 2)
    assert done == [0, 1]
