"""Writes deltas in SkyRL's format. The trainers' tier holds the fleet against SkyRL's own writer."""

import json

import numpy as np
import xxhash
import zstandard
from safetensors.numpy import save_file


def save_delta(sync_dir, version, old, new):
    folder, payloads, records = sync_dir / f"delta-{version:08d}", {}, []
    folder.mkdir(parents=True, exist_ok=True)
    for name in (name for name in new if new[name].tobytes() != old[name].tobytes()):
        changes = new[name].view(np.uint8) ^ old[name].view(np.uint8)
        payloads[name] = np.frombuffer(zstandard.compress(changes.tobytes()), np.uint8)
        records.append(
            {
                "name": name,
                "payload_file": "payload.safetensors",
                "payload_key": name,
                "compressed_num_bytes": len(payloads[name]),
                "checksum": xxhash.xxh3_128_hexdigest(new[name].tobytes()),
            }
        )
    save_file(payloads, folder / "payload.safetensors")
    manifest = {"version": version, "base_version": version - 1, "tensors": records}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder
