from types import SimpleNamespace

import pytest

from kubetron_trainer import nccl_network
from tests.support.recipes import recipe_of

LOG = """node-0:71:71 [0] NCCL INFO NET/IB : No device found.
node-0:71:71 [0] NCCL INFO NET/Socket : Using [0]eth0:10.0.0.4<0>
node-0:71:94 [0] NCCL INFO Using network {}
"""


def warnings_of(monkeypatch, probe, *, rank=0, **resources):
    monkeypatch.setattr(nccl_network, "PROBE", probe)
    recipe, warnings = recipe_of({"preset": "llama32_1b", "resources": {"nodes": 2} | resources}), []
    ctx = SimpleNamespace(recipe=recipe, rank=rank, local_rank=rank)
    with nccl_network.checking_network(ctx, warnings.append):
        pass
    return warnings


def logging(network):
    """A probe that writes where NCCL would, and only if NCCL would."""
    write = f"open(os.environ['NCCL_DEBUG_FILE'], 'w').write({LOG.format(network)!r})"
    return f"import os; os.environ['NCCL_DEBUG'] == 'INFO' and {write}"


@pytest.mark.parametrize("network", ["IB", "AWS Libfabric", "Socket"])
def test_only_tcp_draws_a_warning_wherever_the_workers_log(monkeypatch, tmp_path, network):
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(tmp_path / "log"))
    assert warnings_of(monkeypatch, logging(network)) == [nccl_network.TCP_WARNING] * (network == "Socket")
    assert nccl_network.find_network(0) == network
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("case", [{"nodes": 1}, {"device": "cpu"}, {"rank": 1}])
def test_only_rank_0_of_several_gpu_nodes_asks(monkeypatch, case):
    assert warnings_of(monkeypatch, logging("Socket"), **case) == []


@pytest.mark.parametrize("probe", ["raise SystemExit(1)", "import time; time.sleep(60)"])
def test_a_probe_that_fails_or_hangs_stops_no_run(monkeypatch, probe):
    monkeypatch.setattr(nccl_network, "TIMEOUT_SECONDS", 0.2)
    assert warnings_of(monkeypatch, probe) == []
