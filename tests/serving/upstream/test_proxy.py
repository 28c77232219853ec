"""Whatever a caller gets straight from the upstream, it gets through the proxy."""

import itertools
import queue
import subprocess
import threading

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from sidecar.errors import OptionError
from sidecar.serving.server import Server
from sidecar.serving.settings import Settings
from sidecar.serving.upstream import Upstream
from tests.programs import find, wait_for
from tests.serving.upstream import fakes

INFER = f"{fakes.SERVICE}/ModelInfer"
BOTH_PATHS = pytest.mark.parametrize("path", [INFER, "/vendor.Extras/Anything"])
ROOMY = [("grpc.max_receive_message_length", -1), ("grpc.max_metadata_size", 1 << 20)]


def proxy_for(address, **settings):
    """It forwards from the start; these tests never load the local copy."""
    settings = Settings(**{"grpc_port": 0, "http_port": 0, "upstream": address} | settings)
    return Server(settings, lambda service: Upstream(service, None, None, None, 30.0))


@pytest.fixture(scope="module")
def ends():
    upstream = fakes.Upstream()
    with (
        fakes.listening(upstream) as address,
        proxy_for(address) as server,
        grpc.insecure_channel(address, ROOMY) as direct,
        grpc.insecure_channel(server.grpc_address, ROOMY) as proxied,
    ):
        yield upstream, direct, proxied, server


def outcome(channel, path, payload, metadata=()):
    call = channel.unary_unary(path).future(payload, metadata=metadata, timeout=60)
    reply = None if call.exception() else call.result()
    return reply, call.code(), call.details() or "", tuple(call.initial_metadata()), tuple(call.trailing_metadata())


@BOTH_PATHS
@pytest.mark.parametrize("payload", [b"", b"\xff not protobuf", bytes(range(256)) * 20_000], ids=len)
def test_bytes_and_metadata_pass_untouched(ends, path, payload):
    upstream, direct, proxied, _ = ends
    seen = []

    def echo(requests, context):
        seen.append([(key, value) for key, value in context.invocation_metadata() if key != "user-agent"])
        context.send_initial_metadata([("head", "1"), ("head", "2"), ("head-bin", b"\0\xff")])
        context.set_trailing_metadata([("tail-bin", b"\1")])
        yield next(requests)[::-1]

    upstream.methods[path] = echo
    metadata = [("authorization", "Bearer " + "x" * 20_000), ("tag", "a"), ("tag", "b"), ("trace-bin", b"\0\x80")]
    expected = outcome(direct, path, payload, metadata)
    assert expected[:2] == (payload[::-1], grpc.StatusCode.OK)
    assert outcome(proxied, path, payload, metadata) == expected
    assert seen == [metadata, metadata]


@BOTH_PATHS
@pytest.mark.parametrize("headers", [False, True])
def test_every_failure_passes_untouched(ends, path, headers):
    upstream, direct, proxied, _ = ends

    def fail(requests, context):
        if headers:
            context.send_initial_metadata([("head", "1")])
        context.set_trailing_metadata([("grpc-status-details-bin", b"\x08\x03")])
        context.set_code(grpc.StatusCode[next(requests).decode()])
        context.set_details("naïve 100% ☃\nsecond line")
        yield from ()

    upstream.methods[path] = fail
    for code in set(grpc.StatusCode) - {grpc.StatusCode.OK}:
        expected = outcome(direct, path, code.name.encode())
        assert expected[1] == code
        assert outcome(proxied, path, code.name.encode()) == expected


def test_a_method_that_the_upstream_lacks_is_unimplemented(ends):
    _, direct, proxied, _ = ends
    expected = outcome(direct, "/no.Such/Method", b"")
    assert expected[1] == grpc.StatusCode.UNIMPLEMENTED
    # The refusal races with the request's own bytes.
    assert {outcome(proxied, "/no.Such/Method", bytes(size)) for size in (0, 1_000_000) * 20} == {expected}


@BOTH_PATHS
def test_the_deadline_and_a_cancellation_reach_the_upstream(ends, path):
    upstream, _, proxied, server = ends
    remaining, ended = queue.Queue(), threading.Event()

    def linger(requests, context):
        context.add_callback(ended.set)
        remaining.put(context.time_remaining())
        ended.wait(120)
        yield b""

    upstream.methods[path] = linger
    call = proxied.unary_unary(path).future(b"", timeout=1000)
    # gRPC rounds a timeout up to three digits at each hop.
    assert 900 < remaining.get(timeout=60) < 1030
    assert not ended.is_set()
    call.cancel()
    assert ended.wait(60)
    wait_for(lambda: server.service.stats.in_flight == 0)

    ended.clear()
    assert proxied.unary_unary(path).future(b"", timeout=0.5).code() == grpc.StatusCode.DEADLINE_EXCEEDED


def test_calls_leave_no_thread_behind(ends):
    upstream, _, proxied, _ = ends
    path = "/vendor.Extras/Open"
    upstream.methods[path] = lambda requests, context: iter([next(requests)])
    before = threading.active_count()
    for _ in range(30):
        # The upstream ends each call while the caller still holds its side open.
        held = threading.Event()
        assert list(proxied.stream_stream(path)(itertools.chain([b"a"], iter(held.wait, True)), timeout=60)) == [b"a"]
        held.set()
    wait_for(lambda: threading.active_count() <= before + 8, "the threads' end")


def test_a_stream_flows_both_ways_message_by_message(ends):
    upstream, _, proxied, _ = ends
    path = f"{fakes.SERVICE}/ModelStreamInfer"

    def twice(requests, context):
        for request in requests:
            yield request
            yield request.upper()
        context.abort(grpc.StatusCode.ABORTED, "after four")

    upstream.methods[path] = twice
    outbox = queue.Queue()
    replies = proxied.stream_stream(path)(iter(outbox.get, None), timeout=60)
    for word in (b"a", b"b"):
        outbox.put(word)
        assert [next(replies), next(replies)] == [word, word.upper()]
    outbox.put(None)
    with pytest.raises(grpc.RpcError):
        next(replies)
    assert (replies.code(), replies.details()) == (grpc.StatusCode.ABORTED, "after four")


def test_health_is_the_proxys_own_and_survives_the_upstream():
    upstream = fakes.Upstream()
    with fakes.listening(upstream) as address:
        pass
    with proxy_for(address) as server, grpc.insecure_channel(server.grpc_address) as channel:
        ready = channel.unary_unary(f"{fakes.SERVICE}/ServerReady")
        assert ready.future(b"", timeout=60).code() == grpc.StatusCode.UNAVAILABLE
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service="liveness"))
        assert health.status == health.SERVING
        with fakes.listening(upstream, address):
            wait_for(lambda: ready.future(b"", timeout=60).code() == grpc.StatusCode.OK, "the reconnection")


@pytest.mark.parametrize("address", ["triton", "http://triton:8001", "triton:0", "triton:70000", "a b:1", ":8001"])
def test_an_address_that_is_not_host_and_port_is_refused(address):
    with pytest.raises(OptionError, match="HOST:PORT"):
        proxy_for(address)


def test_the_proxy_refuses_to_be_its_own_upstream():
    with pytest.raises(OptionError, match="this server itself"):
        proxy_for("localhost:8001", grpc_port=8001)


def test_an_upstream_behind_tls(tmp_path):
    key, cert = tmp_path / "key.pem", tmp_path / "cert.pem"
    options = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=up -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([find("openssl"), *options.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    credentials = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())])
    with (
        fakes.listening(fakes.Upstream(), credentials=credentials) as address,
        proxy_for(address, upstream_ca=cert) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
    ):
        assert outcome(channel, f"{fakes.SERVICE}/ServerReady", b"")[:2] == (b"\x08\x01", grpc.StatusCode.OK)
    for bad, complaint in [(key, "no PEM certificate"), (tmp_path / "absent", "cannot read")]:
        with pytest.raises(OptionError, match=complaint):
            proxy_for(address, upstream_ca=bad)
