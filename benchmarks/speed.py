"""Archspan beside its peers, one after the other. Prints a table, and writes the figures as JSON."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import controller
import workloads

HERE = Path(__file__).parent
VLLM_PYTHON = HERE.parent / ".engines/vllm/bin/python"  # `make test-engines` installs it
OFFLINE = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def shared_prefix():
    script = [sys.executable, HERE / "shared_prefix.py"]
    figures = json.loads(subprocess.run(script, check=True, stdout=subprocess.PIPE).stdout)
    print(f"shared-prefix {figures}", flush=True)
    return figures


OTHERS = {"controller": controller.measure, "shared-prefix": shared_prefix}  # they print their own figures


def measure(contender, name, model, folder, warm_up, steps, device):
    """Medians over the steps after any that warm up; and the process's peak memory, or its GPU's."""
    python = VLLM_PYTHON if contender == "vllm" else sys.executable
    command = [python, HERE / "contenders.py", contender, name, model, folder, str(warm_up + steps)]
    environment = os.environ | OFFLINE | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    environment |= {"TORCH_COMPILE_DISABLE": "1"} if contender == "vllm" else {}
    with (folder / "log").open("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{contender} failed on {name}:\n{(folder / 'log').read_text()[-3000:]}")
    timed = json.loads((folder / "result.json").read_text())[warm_up:]
    medians = {key: median(step.get(key, 0) for step in timed) for key in timed[0]}
    return {"steps": [step["seconds"] for step in timed], "peak_gib": usage.ru_maxrss / 2**20} | medians


def contenders(name, workload):
    if name in workloads.GROWTH:
        return ["archspan"]
    if workload.kind == "limit":
        return ["limit-32", "limit-8000"]
    if workload.kind == "sample":
        peers = ["vllm"] if VLLM_PYTHON.exists() else []
        return ["sampler", *peers, "generate"] if name == "sampler" else ["sampler", *peers]
    return ["archspan", "trl"]


def show(name, results):
    ours = next(iter(results.values()))
    for contender, own in results.items():
        line = f"{name:<12} {contender:<9} {own['seconds']:8.2f} s {own['peak_gib']:6.2f} GiB"
        if own is not ours:
            own["ratio"] = own["seconds"] / ours["seconds"]
            line += f"   Archspan is {own['ratio']:.1f} times as fast"
        elif "utilization" in own:
            phases = (
                f"{key.removeprefix('timing_s/')} {value:.2f}" for key, value in own.items() if "/" in key
            )
            line += f"   {own['utilization']:.0%} of the matrix rate; {', '.join(phases)}"
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"any of {[*workloads.EVERY, *OTHERS]}; by default the device's workloads"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=3, help="timed steps of Archspan")
    parser.add_argument("--peer-steps", type=int, default=1, help="timed steps of each peer; 0 for no peers")
    parser.add_argument("--json", type=Path, default=Path("runs/bench.json"))
    args = parser.parse_args()
    default = workloads.WORKLOADS | workloads.GROWTH if args.device == "cpu" else workloads.GPU_WORKLOADS
    report = {}
    args.json.parent.mkdir(parents=True, exist_ok=True)
    for name in args.names or default:
        if name in OTHERS:
            report[name] = OTHERS[name]()
            args.json.write_text(json.dumps(report, indent=2))
            continue
        workload = workloads.EVERY[name]
        ours, *peers = contenders(name, workload)
        report[name] = {}
        for contender, steps in [
            (ours, args.steps),
            *((peer, args.peer_steps) for peer in peers if args.peer_steps),
        ]:
            with tempfile.TemporaryDirectory() as scratch:
                warm_up = int(contender == ours or workload.peer_warms_up)
                model = workloads.prepare(workload, warm_up + steps, Path(scratch))
                report[name][contender] = measure(
                    contender, name, model, Path(scratch), warm_up, steps, args.device
                )
        show(name, report[name])
        args.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
