"""Only holders of the run's key take part in it. The peers that lack it are the tests' own, on loopback."""

import asyncio
import os
import secrets
import socket
import stat
import time
from contextlib import ExitStack, asynccontextmanager, suppress

import aiohttp
import psutil
from aiohttp import web

from kubetron.report import Cause, Fault, Outcome, Report
from kubetron_trainer.launcher import unproven
from kubetron_trainer.launcher.handshake import AgentProof, Challenge, LeaderProof, authenticate_leader
from kubetron_trainer.launcher.protocol import JOIN_PATH, Dismiss, Done, End, Join, Leaving, Start
from kubetron_trainer.launcher.run_key import RunKey
from kubetron_trainer.storage.run_dir import RunDir
from tests.launcher.gang import is_gone
from tests.support.waiting import wait_for


def noise():
    return secrets.token_hex(32)


def keys(gang):
    return RunDir(gang.folder).keys()


@asynccontextmanager
async def dial(port):
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(f"http://127.0.0.1:{port}{JOIN_PATH}") as connection,
    ):
        yield connection


@asynccontextmanager
async def listening(port, handle):
    """Answers at a port as `handle` does. Gives a queue that gets an item as each connection ends."""
    ended = asyncio.Queue()

    async def serve(request):
        connection = web.WebSocketResponse()
        await connection.prepare(request)
        with suppress(ConnectionError, TypeError):  # the peer has hung up
            await handle(connection)
        ended.put_nowait(None)
        return connection

    application = web.Application()
    application.router.add_get(JOIN_PATH, serve)
    runner = web.AppRunner(application, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        yield ended
    finally:
        await runner.cleanup()


async def say(connection, *messages):
    """Sends them all, and returns what comes back before the peer hangs up."""
    with suppress(ConnectionError):
        for message in messages:
            await connection.send_str(message if isinstance(message, str) else message.model_dump_json())
    return [frame.data async for frame in connection if frame.type is aiohttp.WSMsgType.TEXT]


async def prove(connection, key):
    """Goes through an agent's handshake with that key. Returns what it sent, and whether it was accepted."""
    sent, send = [], connection.send_str
    connection.send_str = lambda text: sent.append(text) or send(text)
    with suppress(ConnectionError):
        await authenticate_leader(connection, lambda _: asyncio.sleep(0, key))
        return sent, True
    return sent, False


def is_open(connection):
    try:
        return connection.recv(1, socket.MSG_DONTWAIT) != b""
    except BlockingIOError:
        return True
    except ConnectionError:
        return False


def test_a_peer_with_no_key_a_wrong_key_or_a_replayed_proof_cannot_join_displace_or_end(gang):
    pods = gang.start_all({"1/*": "wait"})
    workers = [gang.worker(1, rank) for rank in (0, 1)]
    (path,) = keys(gang)
    key = RunKey.read(pods[1].config, path.name.removeprefix(".key-"))
    report = gang.report()
    join = Join(identity=report.identity, index=1, node="other", pod_uid="other", started=time.time() + 60)
    harm = [join, Done(fault=Fault(cause=Cause.BAD_DATA, message="made up"), is_final=True), Leaving()]

    async def try_all():
        async with dial(gang.port) as connection:
            recorded, is_accepted = await prove(connection, key)
            assert is_accepted
        async with dial(gang.port) as connection:
            assert not (await prove(connection, RunKey(key.id, os.urandom(32))))[1]
        for opening in ([], [""], ["{"], [AgentProof(nonce=noise(), proof=noise())], recorded):
            async with dial(gang.port) as connection:
                Challenge.model_validate_json(await connection.receive_str())
                assert await say(connection, *opening, *harm) == []

    asyncio.run(try_all())
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert key.secret.hex() not in f"{key} {gang.report().model_dump_json()}"
    assert not any(is_gone(worker["pid"]) for worker in workers)
    (gang.folder / "stop-1").touch()
    assert gang.finish(*pods) == [0, 0]
    assert (gang.result.outcome, gang.result.restarts.count, keys(gang)) == (Outcome.SUCCEEDED, 0, [])
    assert {worker["key"] for worker in workers} == {key.for_generation(1).hex()}


def test_a_false_leader_starts_no_worker_and_ends_no_follower(gang):
    follower = gang.start(1)
    config = follower.config
    key = RunKey.generate(config)
    key.post(config)  # as a leader that was killed leaves it
    (gang.folder / ".key-notes").touch()
    success = End(report=Report(identity=config.identity, outcome=Outcome.SUCCEEDED), is_stored=True)
    orders = [Start(generation=1, store_port=gang.port), success, Dismiss(reason="go", is_final=True)]
    heard = []

    async def with_no_handshake(connection):
        heard.extend(await say(connection, *orders))

    async def with_a_key_of_its_own(connection):
        heard.extend(await say(connection, Challenge(key_id=noise(), nonce=noise()), *orders))

    async def with_the_agents_own_proof(connection):
        await connection.send_str(Challenge(key_id=key.id, nonce=noise()).model_dump_json())
        answer = AgentProof.model_validate_json(await connection.receive_str())
        heard.extend(await say(connection, LeaderProof(proof=answer.proof), *orders))

    async def try_all():
        for handle in (with_no_handshake, with_a_key_of_its_own, with_the_agents_own_proof):
            async with listening(gang.port, handle) as ended:
                await asyncio.wait_for(ended.get(), 30)

    asyncio.run(try_all())
    assert (heard, follower.is_alive(), list(gang.folder.glob("started-*"))) == ([], True, [])
    assert gang.finish(gang.start(0), follower) == [0, 0]
    assert [path.name for path in gang.folder.glob(".key-*")] == [".key-notes"]


def test_a_handshake_that_is_relayed_to_the_true_leader_fails(gang):
    """Or the follower's workers would take the relay's host for that of their store."""
    relay, passed = gang.reserve_port(), []
    gang.start(0), gang.start(1, leader_port=relay)
    wait_for(lambda: keys(gang), interval=0.02)

    async def pass_on(follower):
        async with dial(gang.port) as leader:
            await follower.send_str(await leader.receive_str())
            passed.append(await say(leader, await follower.receive_str()))

    async def relay_once():
        async with listening(relay, pass_on) as ended:
            await asyncio.wait_for(ended.get(), 30)

    asyncio.run(relay_once())
    assert passed[0] == []
    assert gang.report().joined <= 1


def test_unproven_peers_are_bounded_in_number_bytes_and_time_and_keep_no_one_out(gang, monkeypatch, capfd):
    monkeypatch.setattr(unproven, "SPARE_CONNECTIONS", 4)
    gang.spec["recovery"], gang.script = {"nodeLossSeconds": 9}, {"1/*": "wait"}
    leader = gang.start(0)
    wait_for(lambda: keys(gang) and gang.report().joined, interval=0.02)
    with ExitStack() as stack:

        def connect(source="127.0.0.1"):
            address = ("127.0.0.1", gang.port)
            return stack.enter_context(socket.create_connection(address, source_address=(source, 0)))

        wordy, malformed = connect(), connect()
        wordy.sendall(b"GET /report HTTP/1.1\r\nHost: x\r\n" + b"Filler: %b\r\n" % (b"x" * 3000) * 4)
        malformed.sendall(b"GET /report HTTP/1.1\r\nno colon\r\n\r\n")
        with suppress(ConnectionError):
            assert wordy.recv(100) == b""
        assert b" 400 " in malformed.recv(100)
        alone, crowd = connect(), [connect("127.0.0.2") for _ in range(30)]
        gang.report()  # which is accepted after them
        assert is_open(alone)
        assert sum(map(is_open, crowd)) <= 5
        follower = gang.start(1)
        gang.worker(1, 1)
        wait_for(lambda: not any(map(is_open, [alone, *crowd])), interval=0.05)
    (gang.folder / "stop-1").touch()
    assert gang.finish(leader, follower) == [0, 0]
    assert gang.result.restarts.count == 0
    assert "Traceback" not in capfd.readouterr().err


def test_a_late_follower_hears_of_a_refusal_that_leaves_the_folder_as_it_was(gang):
    gang.folder.mkdir()
    before = {"metrics.jsonl": b"someone's own", ".lock": b"", f".key-{noise()}": b"another's"}
    for name, content in before.items():
        (gang.folder / name).write_bytes(content)
    leader = gang.start(0)
    wait_for(lambda: len(keys(gang)) == 2 and gang.report().outcome, interval=0.02)
    follower = gang.start(1)
    assert gang.finish(leader, follower) == [1, 1]
    assert follower.termination_message().restarts.last.cause is Cause.FOLDER_MISMATCH
    assert {path.name: path.read_bytes() for path in gang.folder.iterdir()} == before


def test_a_key_that_is_opened_to_others_is_closed_again_and_keeps_no_follower_out(gang):
    leader = gang.start(0)
    (path,) = wait_for(lambda: keys(gang), interval=0.02)
    path.chmod(0o644)
    assert gang.finish(gang.start(1), leader) == [0, 0]


def test_one_node_keeps_its_key_in_memory_and_its_ports_on_loopback(gang):
    gang.spec["resources"]["nodes"], gang.script = 1, {"1/0": "raise", "2/0": "train"}
    leader = gang.start(0, is_pod=False)
    first, second = gang.worker(1, 0), gang.worker(2, 0)
    assert keys(gang) == []
    assert len({"", first["key"], second["key"]}) == 3
    assert second["NCCL_SOCKET_IFNAME"] == "lo"
    ports = [each for each in psutil.Process(leader.pid).net_connections() if each.status == "LISTEN"]
    assert [each.laddr.ip for each in ports] == ["127.0.0.1"]
