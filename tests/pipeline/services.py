"""Ray, TransferQueue and Yuanrong, private to the namespaces of hack/sealed."""

import os
import tempfile
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from tests.support.processes import ROOT, Process, free_port
from tests.support.waiting import eventually


@contextmanager
def running_ray():
    """TransferQueue's actors ask for three CPUs, whatever the machine has."""
    import ray

    assert os.environ.get("ROLLOUT_FLEET_SEALED"), (
        "Run this through hack/sealed, as `make test-pipeline` does."
    )
    os.environ["PYTHONPATH"] = f"{ROOT / 'operator'}:{ROOT}"
    # pytest's folders have paths too long for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        context = ray.init(
            address="local",
            num_cpus=4,
            object_store_memory=2**29,
            include_dashboard=False,
            log_to_driver=False,
            _temp_dir=folder,
        )
        try:
            yield context.address_info["gcs_address"]
        finally:
            ray.shutdown()


@contextmanager
def running_transferqueue(backend="SimpleStorage", **settings):
    import ray
    import transfer_queue
    from omegaconf import OmegaConf

    transfer_queue.init(OmegaConf.create({"backend": {"storage_backend": backend, backend: settings}}))
    try:
        yield transfer_queue
    finally:
        transfer_queue.close()
        eventually(
            lambda: not any("TransferQueue" in each["name"] for each in ray.util.list_named_actors(True))
        )


@contextmanager
def running_yuanrong(folder):
    """One worker, with its own metadata service. Yields its port."""
    home, port, ready = Path(find_spec("yr.datasystem").origin).parent, free_port(), folder / "ready"
    flags = {
        "worker_address": f"127.0.0.1:{port}",
        "metastore_address": f"127.0.0.1:{free_port()}",
        "start_metastore_service": "true",
        "shared_memory_size_mb": 512,
        "arena_per_tenant": 1,
        "ready_check_path": ready,
        "health_check_path": folder / "healthy",
        "log_dir": folder / "logs",
        "rocksdb_store_dir": folder / "rocksdb",
        "unix_domain_socket_dir": "uds",
    }
    command = [
        "env",
        "--chdir",
        folder,
        home / "datasystem_worker",
        *(f"--{k}={v}" for k, v in flags.items()),
    ]
    worker = Process(command, folder / "worker.log", {"LD_LIBRARY_PATH": str(home / "lib")})
    try:
        eventually(lambda: worker.check() or ready.exists(), 180)
        os.environ["DATASYSTEM_CLIENT_LOG_DIR"] = str(folder / "logs")
        yield port
    finally:
        worker.kill()
