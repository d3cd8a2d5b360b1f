"""The Kubernetes client against a small API server with TLS, for what a real one does only rarely."""

import asyncio
import contextlib
import json
import ssl
import sys
import time
from datetime import UTC, datetime, timedelta

import pytest
import yaml
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from rollout_fleet.kube.client import Kube
from rollout_fleet.kube.errors import KubeError
from rollout_fleet.kube.kinds import ROLLOUT_REPLICA
from tests.support.waiting import soon

PEM = serialization.Encoding.PEM


def fleet_at(version):
    return {"metadata": {"name": "policy", "namespace": "default", "resourceVersion": version}}


class Authority:
    """Like the CA of an old EKS cluster, it writes no key identifiers."""

    def __init__(self):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.pem = self._sign("ca", self._key, x509.BasicConstraints(ca=True, path_length=None))

    def issue(self, name):
        key = ec.generate_private_key(ec.SECP256R1())
        private = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return self._sign(name, key, x509.SubjectAlternativeName([x509.DNSName(name)])), private.decode()

    def _sign(self, name, key, extension):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("ca", name))
        now, day = datetime.now(UTC), timedelta(days=1)
        draft = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        signed = draft.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())
        return signed.public_bytes(PEM).decode()


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.authority = Authority()
        self.requests = []
        self.answer = self.show_caller

    async def show_caller(self, request):
        return web.json_response({"caller": caller_of(request)})

    async def handle(self, request):
        self.requests.append(request)
        return await self.answer(request)

    def write_kubeconfig(self, user, current="ours"):
        ours = {"server": self.url, "certificate-authority": "ca.pem", "tls-server-name": "kubernetes"}
        config = {
            "current-context": current,
            "clusters": [{"name": "ours", "cluster": ours}],
            "users": [{"name": "ours", "user": user}, {"name": "other", "user": {"token": "other"}}],
            "contexts": [
                {"name": name, "context": {"cluster": "ours", "user": name}} for name in ("ours", "other")
            ],
        }
        (self.folder / "kubeconfig").write_text(yaml.safe_dump(config))

    def use_plugin(self, *command):
        api_version = "client.authentication.k8s.io/v1"
        self.write_kubeconfig(
            {"exec": {"apiVersion": api_version, "command": command[0], "args": [*command[1:]]}}
        )

    def let_plugin_give(self, **status):
        answer = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}
        (self.folder / "credential").write_text(json.dumps(answer))
        self.use_plugin("cat", str(self.folder / "credential"))

    def let_plugin_give_certificate(self, name, **status):
        certificate, key = self.authority.issue(name)
        self.let_plugin_give(clientCertificateData=certificate, clientKeyData=key, **status)


def caller_of(request):
    certificate = request.get_extra_info("peercert")
    return certificate["subject"][0][0][1] if certificate else request.headers.get("Authorization")


@pytest.fixture
async def cluster(tmp_path, monkeypatch):
    cluster = Cluster(tmp_path)
    (tmp_path / "ca.pem").write_text(cluster.authority.pem)
    (tmp_path / "server.pem").write_text("".join(cluster.authority.issue("kubernetes")))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.pem")
    tls.load_verify_locations(tmp_path / "ca.pem")
    tls.verify_mode = ssl.CERT_OPTIONAL
    server = web.Server(cluster.handle, handler_cancellation=True)
    await (runner := web.ServerRunner(server, shutdown_timeout=0.1)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    cluster.url = f"https://127.0.0.1:{runner.addresses[0][1]}"
    cluster.write_kubeconfig({"token": "first"})
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    yield cluster
    await runner.cleanup()


@contextlib.asynccontextmanager
async def connected():
    kube = await Kube.connect()
    try:
        yield kube
    finally:
        await kube.close()


async def caller(kube):
    return (await kube.get(ROLLOUT_REPLICA, "default", "policy"))["caller"]


def event(kind, manifest):
    return json.dumps({"type": kind, "object": manifest}).encode() + b"\n"


async def test_a_quiet_object_whose_version_has_expired_is_still_followed(cluster):
    changed = asyncio.Event()

    async def answer(request):
        if "watch" not in request.query:
            return web.json_response(fleet_at("5"))
        if request.query["resourceVersion"] == "5":
            return web.Response(body=event("ERROR", {"code": 410, "message": "too old resource version"}))
        await (watch := web.StreamResponse()).prepare(request)
        await watch.write(event("ADDED", fleet_at("5")))
        await changed.wait()
        await watch.write(event("MODIFIED", fleet_at("9001")))
        return watch

    cluster.answer = answer
    asyncio.get_running_loop().call_later(0.3, changed.set)
    async with connected() as kube, asyncio.timeout(10):
        states = kube.follow(ROLLOUT_REPLICA, "default", "policy")
        while await anext(states) != fleet_at("9001"):
            pass
        await states.aclose()

    assert len(cluster.requests) == 5


async def test_watches_that_end_at_once_are_opened_less_and_less_often(cluster):
    async def answer(request):
        return web.Response() if "watch" in request.query else web.json_response(fleet_at("5"))

    cluster.answer = answer
    async with connected() as kube:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.7):
                async for _ in kube.follow(ROLLOUT_REPLICA, "default", "policy"):
                    pass

    assert len(cluster.requests) <= 8


async def test_a_throttled_call_is_repeated_when_the_server_says(cluster):
    async def answer(request):
        if len(cluster.requests) == 1:
            return web.json_response(
                {"message": "Too many requests"}, status=429, headers={"Retry-After": "1"}
            )
        return web.json_response(await request.json())

    cluster.answer, started = answer, time.monotonic()
    async with connected() as kube:
        assert await kube.patch(ROLLOUT_REPLICA, "default", "policy", {"spec": {}}) == {"spec": {}}

    assert (len(cluster.requests), time.monotonic() - started >= 1) == (2, True)


async def test_a_call_gives_up_if_the_server_asks_it_to_wait_too_long(cluster):
    async def answer(_):
        return web.json_response(
            {"message": "Too many requests"}, status=429, headers={"Retry-After": "3600"}
        )

    cluster.answer = answer
    async with connected() as kube:
        with pytest.raises(KubeError, match="Too many requests"):
            await caller(kube)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (
            (sys.executable, "-c", "raise SystemExit('The SSO session has expired.')"),
            "SSO session has expired",
        ),
        (("no-such-login-plugin",), "no-such-login-plugin failed.*No such file"),
        (("echo", "Enter your password:"), "failed to decode"),
    ],
)
async def test_a_plugin_that_fails_is_an_error_and_no_anonymous_call(cluster, command, cause):
    cluster.use_plugin(*command)

    with pytest.raises(KubeError, match=cause):
        await Kube.connect()


async def test_a_plugin_that_gives_no_credential_is_an_error(cluster):
    cluster.let_plugin_give(clientCertificateData="without its key")

    with pytest.raises(KubeError, match="neither a token nor a certificate"):
        await Kube.connect()


async def test_a_plugins_certificate_is_renewed_when_the_server_refuses_it(cluster):
    async def refuse_the_first(request):
        return (
            web.Response(status=401) if caller_of(request) == "first" else await cluster.show_caller(request)
        )

    cluster.let_plugin_give_certificate("first")
    async with connected() as kube:
        assert await caller(kube) == "first"
        cluster.let_plugin_give_certificate("second")
        cluster.answer = refuse_the_first

        assert await asyncio.gather(caller(kube), caller(kube)) == ["second"] * 2


async def test_a_plugins_certificate_is_renewed_when_it_expires(cluster):
    expiry = datetime.now(UTC) + timedelta(seconds=0.3)
    cluster.let_plugin_give_certificate("first", expirationTimestamp=expiry.isoformat())
    async with connected() as kube:
        cluster.let_plugin_give_certificate("second")

        async def is_renewed():
            return await caller(kube) == "second"

        await soon(is_renewed)


async def test_a_renewal_stays_with_its_context_when_the_user_has_switched_to_another(cluster):
    async def refuse_the_first(request):
        is_first = caller_of(request) == "Bearer first"
        return web.Response(status=401) if is_first else await cluster.show_caller(request)

    cluster.answer = refuse_the_first
    async with connected() as kube:
        cluster.write_kubeconfig({"token": "second"}, current="other")

        assert await caller(kube) == "Bearer second"


async def test_an_old_clusters_authority_is_trusted_under_the_strict_default_of_python_3_13(
    cluster, monkeypatch
):
    def create_strict_context(*arguments, create=ssl.create_default_context, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict_context)
    async with connected() as kube:
        assert await caller(kube) == "Bearer first"

    (cluster.folder / "ca.pem").write_text(Authority().pem)
    async with connected() as kube:
        with pytest.raises(KubeError, match="CERTIFICATE_VERIFY_FAILED"):
            await caller(kube)
