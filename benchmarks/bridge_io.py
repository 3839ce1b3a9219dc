"""Loading and exporting a 2.4 GB model at TP 2, beside a plain safetensors read and write."""

import os
import shutil
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import torch
import workloads
from safetensors.torch import load_file, save_file

from archspan.bridge import AutoBridge, Layout
from archspan.bridge.writer import BUCKET_BYTES
from archspan.config.schema import ClusterConfig
from archspan.files import sync
from archspan.quiet import silence_libraries
from archspan.workers.executor import Ranks
from archspan.workers.launcher import Launcher

SHAPE = workloads.SHAPES["qwen3-1.7b"] | {"num_hidden_layers": 22, "vocab_size": 49152}
ROUNDS = 3


def watched(action):
    """Its seconds, and how far it raised the resident memory at any moment."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    started = time.perf_counter()
    action()
    done.set()
    return time.perf_counter() - started, max(sizes) - sizes[0]


class Rank:
    def __init__(self, source):
        self.bridge = AutoBridge.from_pretrained(source)
        self.chunks = self.bridge.load_model(Layout(tp=2), torch.bfloat16)

    def load(self):
        return watched(partial(self.bridge.load_weights, self.chunks))

    def export(self, folder):
        return watched(partial(self.bridge.save_pretrained, self.chunks, folder))


def main():
    silence_libraries()
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch) / "source", Path(scratch) / "out"
        workloads.write_random_model(SHAPE, source)
        os.sync()
        held = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
        size, largest = sum(t.nbytes for t in held.values()), max(t.nbytes for t in held.values())

        def read():
            for name, tensor in load_file(source / "model.safetensors").items():
                held[name].copy_(tensor)

        def write():
            save_file(held, out / "plain")
            sync(out / "plain")  # as an export does

        results = {"read": [], "load": [], "write": [], "export": []}
        with Launcher(ClusterConfig(), 600, devices=2) as launcher:
            ranks = Ranks(launcher.start(Layout(tp=2)), Rank, source)
            for _ in range(ROUNDS):
                results["read"].append(watched(read))
                results["load"] += ranks.call(Rank.load)
                results["export"] += ranks.call(Rank.export, out)
                results["write"].append(watched(write))
                shutil.rmtree(out)
    seconds = {name: median(own for own, _ in runs) for name, runs in results.items()}
    print(f"{size / 1e9:.2f} GB; the bound on extra memory is {max(BUCKET_BYTES, 2 * largest) >> 20} MiB")
    for ours, plain in (("load", "read"), ("export", "write")):
        print(
            f"{ours}: {size / 1e9 / seconds[ours]:.2f} GB/s; plain {plain}: {size / 1e9 / seconds[plain]:.2f} GB/s; "
            f"{seconds[ours] / seconds[plain]:.2f} times as long; "
            f"{max(extra for _, extra in results[ours]) >> 20} MiB extra a rank"
        )


if __name__ == "__main__":
    main()
