from types import SimpleNamespace

import pytest

from raycompile.cluster.sidecar.results import Results
from raycompile.jobs.job import Outcome, Verdict
from raycompile.jobs.protocol import Finished


def test_a_dead_node_under_the_sidecar_is_not_the_jobs_failure(monkeypatch):
    """Ray 2.52 raises this. The sidecar must end, so that the client sends the job again through another."""

    def get(*_, **__):
        raise OSError("Broken pipe")

    monkeypatch.setattr("ray.get", get)
    results = Results(None, (sent := []).extend, sent.append)
    results.expect(SimpleNamespace(ticket=1, job=SimpleNamespace(is_graph=False)))
    with pytest.raises(OSError, match="Broken pipe"):
        results.install(Finished(1, Outcome(Verdict.BUILT, "node"), archive=object()))
    assert sent == []
