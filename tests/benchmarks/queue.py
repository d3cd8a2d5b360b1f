"""Measures the shared queue against TransferQueue's SimpleStorage, and its growth with more rows."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch
from tensordict import NonTensorStack, TensorDict

from rollout_fleet.integrations.ray import shared_queue
from rollout_fleet.integrations.ray.actor_backend import ActorStore
from tests.benchmarks.support.samples import Samples
from tests.benchmarks.support.size import sized
from tests.pipeline.services import running_ray, running_transferqueue
from tests.support.processes import ROOT

ROWS, BATCH, ROUNDS = sized((100_000, 1000, 5), tiny=(100, 10, 1))
KINDS = {"dense": ROWS, "ragged": ROWS // 5, "strings": ROWS // 5}

METHOD = f"""One client puts rows in calls of {BATCH}, gets them all in batches of {BATCH}, and clears them.
Ours is a Ray actor with its index and values in a folder on disk, where each put and acknowledgement is
synced; a clear's files are deleted in the background, outside the timing. The client
is on the actor's node and so opens the value files itself; for `remote` it sends all values through the
actor, as on another node. The baseline is TransferQueue with SimpleStorage and its default two storage units,
in the same Ray, through its client's put, get_meta, get_data and clear_partition, and through its key-value
calls; the faster of the two counts. All are warmed up, start-up is not counted, and they take turns for
{ROUNDS} rounds, and the median of the rounds' ratios counts.
dense is {ROWS} rows of float32[1024]; ragged and strings are
{KINDS["ragged"]} rows of int64 tensors and of texts, 16 to 1024 long. Growth is ours alone, with dense rows
and a new actor for each run, from {ROWS // 10} to {ROWS} rows, and in a single run on to {ROWS * 10}.
An actor's first pass is reported apart from the two that follow, since in a virtual machine it pays for the
first touch of each page of the file cache. Memory is the actor's peak resident size (VmHWM); for `remote`
that counts the pages of Ray's object store that it has touched.""".replace("\n", " ")


def build_column(kind):
    dice = random.Random(0)
    lengths = [dice.randint(16, 1024) for _ in range(BATCH)]
    if kind == "dense":
        return torch.randn(BATCH, 1024)
    if kind == "ragged":
        return [torch.randint(50_000, (length,)) for length in lengths]
    return ["".join(dice.choices("abcdefghij ", k=length)) for length in lengths]


def as_tensordict(column):
    if isinstance(column, list) and isinstance(column[0], str):
        column = NonTensorStack(*column)
    elif isinstance(column, list):
        column = torch.nested.as_nested_tensor(column, layout=torch.jagged)
    return TensorDict({"x": column}, [BATCH])


def assert_same(got, column):
    rows = got.unbind() if torch.is_tensor(got) else list(got)
    assert all(a == b if isinstance(b, str) else torch.equal(a, b) for a, b in zip(rows, column, strict=True))


def keys_of(start):
    return [str(row) for row in range(start, start + BATCH)]


def through_ours(queue, column, rows, samples, name):
    with samples.timing(name):
        with samples.timing(f"{name}.put"):
            for start in range(0, rows, BATCH):
                queue.put({"x": column}, ids=keys_of(start))
        with samples.timing(f"{name}.get"):
            for _ in range(0, rows, BATCH):
                with queue.get("read", ["x"], BATCH) as batch:
                    got = batch["x"]
        with samples.timing(f"{name}.clear"):
            queue.clear()
    queue._connection.sweeper.wait()  # so that deleting the files slows no other contender
    assert_same(got, column)


def through_its_client(tq, column, rows, samples, name):
    client, data = tq.get_client(), as_tensordict(column)
    with samples.timing(name):
        for _ in range(0, rows, BATCH):
            client.put(data, partition_id="client")
        for _ in range(0, rows, BATCH):
            got = client.get_data(client.get_meta(["x"], BATCH, "client", task_name="read"))["x"]
        client.clear_partition("client")
    assert_same(got, column)


def through_its_keys(tq, column, rows, samples, name):
    data = as_tensordict(column)
    with samples.timing(name):
        for start in range(0, rows, BATCH):
            tq.kv_batch_put(keys_of(start), "keys", data)
        for start in range(0, rows, BATCH):
            got = tq.kv_batch_get(keys_of(start), "keys")["x"]
        tq.get_client().clear_partition("keys")
    assert_same(got, column)


def as_if_remote(name):
    queue = shared_queue(name)
    queue._connection.store = ActorStore(queue._connection.backend)
    return queue


def compare(folder, samples):
    queue = shared_queue("compared", folder)
    with running_transferqueue() as tq:
        ways = {
            "client": (through_its_client, tq),
            "keys": (through_its_keys, tq),
            "ours": (through_ours, queue),
            "remote": (through_ours, as_if_remote("compared")),
        }
        for kind, rows in KINDS.items():
            column = build_column(kind)
            for way, target in ways.values():
                way(target, column, 2 * BATCH, Samples(), "warm-up")
            for _ in range(ROUNDS):
                for name, (way, target) in ways.items():
                    way(target, column, rows, samples, f"{kind}.{name}")
    queue.close(delete=True)


def peak_memory(queue):
    status = Path(f"/proc/{queue._connection.backend.run(lambda _: os.getpid())}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def grow(folder, samples):
    column = build_column("dense")
    for rows in [ROWS // 10, ROWS] * ROUNDS + [ROWS * 10]:
        queue = shared_queue("growing", folder)
        through_ours(queue, column, 2 * BATCH, Samples(), "warm-up")
        through_ours(queue, column, rows, samples, f"first_pass.{rows}")
        if rows <= ROWS:
            for _ in range(2):
                through_ours(queue, column, rows, samples, f"time.{rows}")
        samples[f"memory.{rows}"].append(peak_memory(queue))
        if rows <= ROWS:
            through_ours(as_if_remote("growing"), column, rows, samples, f"remote_time.{rows}")
            samples[f"remote_memory.{rows}"].append(peak_memory(queue))
        queue.close(delete=True)


def measure():
    samples = Samples()
    os.environ["TQ_LOGGING_LEVEL"] = "ERROR"
    (ROOT / "build").mkdir(exist_ok=True)
    with running_ray(), tempfile.TemporaryDirectory(dir=ROOT / "build") as folder:
        compare(Path(folder) / "compared", samples)
        grow(Path(folder) / "growing", samples)

    def speedup(kind, ours="ours"):
        rounds = zip(*(samples[f"{kind}.{way}"] for way in ("client", "keys", ours)), strict=True)
        return median(min(client, keys) / own for client, keys, own in rounds)

    def growth(name, rows=ROWS):
        return samples.ratio(f"{name}.{rows}", f"{name}.{rows // 10}")

    figures = {
        "speedup_vs_transferqueue": speedup("dense"),
        "speedup_vs_transferqueue_remote": speedup("dense", "remote"),
        "speedup_vs_transferqueue_ragged": speedup("ragged"),
        "speedup_vs_transferqueue_strings": speedup("strings"),
        "time_growth_at_10x": growth("time"),
        "time_growth_at_10x_first_pass": growth("first_pass"),
        "time_growth_at_10x_remote": growth("remote_time"),
        "time_growth_at_next_10x_first_pass": growth("first_pass", ROWS * 10),
        "memory_growth_at_10x": growth("memory"),
        "memory_growth_at_10x_remote": growth("remote_memory"),
        "memory_growth_at_next_10x": growth("memory", ROWS * 10),
    }
    return {"figures": figures, "samples": samples, "method": METHOD}


def run():
    with tempfile.NamedTemporaryFile("r") as result:
        subprocess.run(
            [ROOT / "hack/sealed", sys.executable, "-m", __name__, result.name], check=True, cwd=ROOT
        )
        return json.load(result)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(measure()))
