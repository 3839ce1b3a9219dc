"""Doubles of vLLM and SGLang around transformers' model and our real receiver, with the servers' hard edges.

They skip a tensor whose name they do not know, answer 503 while paused, lose their weights in sleep, crash if asked
to use memory that they have given back, and keep what they computed until their cache is dropped.
As a program, one takes either server's command line.
"""

import http.server
import json
import os
import re
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy
import torch
import transformers
from safetensors.torch import load_file

from archspan import plugins
from archspan.rollout.servers.host import Host
from rollout import wire
from rollout.experts import chosen_experts

sys.path += plugins.__path__
from archspan_receiver import Receiver


class Died(BaseException):
    """The process is gone, without a word to anyone."""


class Refusal(Exception):
    pass


class Double:
    def __init__(self, backend, folder, options=(), address=("127.0.0.1", 0), key=""):
        self.backend, self.options, self.key = backend, list(options), key
        config = transformers.AutoConfig.from_pretrained(folder)
        self.model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, experts_implementation="eager"
        ).eval()
        self.model.requires_grad_(False)
        device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
        self.receivers = [
            Receiver(rank, device) for rank in range(int(self.option("tp-size|tensor-parallel-size", 1)))
        ]
        self.has_plugin, self.version, self.adapters, self.cache = True, "default", {}, {}
        self.is_paused = self.is_updating = self.is_dead = False
        self.adapter_folders = []
        self.pauses, self.asleep = 0, set()
        self.calls, self.received = [], []  # paths; tensors' names
        self.faults = {}  # by path: a reply, or a function of the body that may give one
        self.on_bucket = lambda tensors: tensors
        self.lock = threading.Lock()
        self.http = http.server.ThreadingHTTPServer(address, Handler)
        self.http.double, self.url = self, f"http://{address[0]}:{self.http.server_port}"
        threading.Thread(target=self.http.serve_forever, args=[0.01], daemon=True).start()

    def option(self, name, default=None):
        found = (re.fullmatch(f"--(?:{name})(?:=(.*))?", option) for option in self.options)
        return next((match[1] or True for match in found if match), default)

    def die(self):
        self.is_dead = True
        self.http.shutdown()
        self.http.server_close()

    # As the receiver's loader

    def begin(self):
        if "weights" in self.asleep or not self.is_paused:
            raise Died

    def load(self, tensors):
        parameters = dict(self.model.named_parameters())
        for name, tensor in self.on_bucket(tensors):
            self.received.append(name)
            if expert := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name):
                stack = parameters[f"{expert[1]}.{'down' if expert[3] == 'down' else 'gate_up'}_proj"][
                    int(expert[2])
                ]
                (stack if expert[3] == "down" else stack.chunk(2)[expert[3] == "up"]).copy_(tensor)
            elif name in parameters:
                parameters[name].copy_(tensor)

    def end(self):
        return []

    def carry_out(self, order):
        """Each process's error, or None. The first has the model, and the others only take part."""
        others = SimpleNamespace(model=torch.nn.Linear(1, 1, bias=False), begin=list, end=list)
        others.load = lambda tensors: others.model.weight.data.zero_()
        errors = [None] * len(self.receivers)

        def run(rank):
            try:
                self.receivers[rank].carry_out(order, others if rank else self)
            except BaseException as error:
                errors[rank] = error

        threads = [threading.Thread(target=run, args=[rank], daemon=True) for rank in range(1, len(errors))]
        for thread in threads:
            thread.start()
        run(0)
        if isinstance(errors[0], Died):
            raise Died
        for thread in threads:
            thread.join()
        return errors

    def answer(self, path, query, body):
        match self.backend, path:
            case _, "/health":
                while self.backend == "sglang" and self.is_paused and not self.is_dead:  # it samples a token
                    time.sleep(0.01)
                return {}
            case "vllm", "/v1/models":
                return {"data": [{"max_model_len": int(self.option("max-model-len", 4096))}]}
            case "vllm", "/get_world_size":
                return {"world_size": len(self.receivers)}
            case "sglang", "/server_info":
                rank = self.option("max-lora-rank")
                lora = {"enable_lora": bool(rank), "max_lora_rank": rank and int(rank)}
                limit = int(self.option("max-total-tokens", 4096)) - 6
                return {"tp_size": len(self.receivers), "max_req_input_len": limit} | lora
            case ("vllm", "/pause") | ("sglang", "/pause_generation"):
                self.is_paused, self.pauses = True, self.pauses + 1
                with self.lock:  # until the token that is being computed is done
                    return {}
            case ("vllm", "/resume") | ("sglang", "/continue_generation"):
                self.is_paused = False
            case ("vllm", "/reset_prefix_cache") | ("sglang", "/flush_cache"):
                self.cache = {}
            case "vllm", "/reset_encoder_cache":
                pass
            case ("vllm", "/sleep") | ("sglang", "/release_memory_occupation"):
                if not self.option("enable-sleep-mode|enable-memory-saver") or self.asleep:
                    raise Refusal("It cannot sleep.")
                self.asleep = {"weights", "kv_cache"}
                if query != "level=1" and not self.option("enable-weights-cpu-backup"):
                    for parameter in self.model.parameters():
                        parameter.zero_()
            case ("vllm", "/wake_up") | ("sglang", "/resume_memory_occupation"):
                self.asleep -= set(body.get("tags") or re.findall(r"tags=(\w+)", query) or self.asleep)
            case _, "/update_weight_version":
                self.version = body["new_version"]
            case "sglang", "/begin_weight_update" | "/end_weight_update":
                if self.is_updating == ("begin" in path):
                    raise Refusal("A session is open already, or none is.")
                self.is_updating = not self.is_updating
            case "sglang", "/plugin_weight_update":
                if not (self.has_plugin and self.is_updating):
                    raise Refusal("There is no such handler, or no session.")
                if errors := list(filter(None, self.carry_out(body["payload"]))):
                    raise Refusal(" | ".join(map(str, errors)))
            case "vllm", "/collective_rpc" if body["method"] == "archspan_order":
                if not self.has_plugin:
                    raise NotImplementedError
                return {
                    "results": [
                        {"error": str(error)} if error else {} for error in self.carry_out(*body["args"])
                    ]
                }
            case ("vllm", "/collective_rpc") | ("sglang", "/update_weights_from_disk"):
                self.begin()
                for file in Path(body.get("model_path") or body["kwargs"]["weights_path"]).glob(
                    "*.safetensors"
                ):
                    self.load(load_file(file).items())
            case ("vllm", "/v1/load_lora_adapter") | ("sglang", "/load_lora_adapter"):
                folder = Path(body["lora_path"])
                self.adapter_folders.append(folder)
                config = json.loads((folder / "adapter_config.json").read_text())
                if self.adapters or config["r"] > int(self.option("max-lora-rank", 0)):
                    raise Refusal("There is no room for this adapter.")
                factors = load_file(folder / "adapter_model.safetensors")
                self.adapters[body["lora_name"]] = {
                    name.removeprefix("base_model.model.").replace("lora_A.", ""): (
                        factors[name.replace("lora_A", "lora_B")].float()
                        @ a.float()
                        * config["lora_alpha"]
                        / config["r"]
                    )
                    for name, a in factors.items()
                    if "lora_A" in name
                }
            case ("vllm", "/v1/unload_lora_adapter") | ("sglang", "/unload_lora_adapter"):
                del self.adapters[body["lora_name"]]
            case "vllm", "/inference/v1/generate":  # not streamed, and under top-k 1
                is_processed = self.option("logprobs-mode") == "processed_logprobs"
                return {"choices": [{"logprobs": {"content": [{"logprob": 0.0 if is_processed else -3.0}]}}]}
            case _:
                raise Refusal(f"There is no route {path}.")
        return {"success": True}

    def events(self, body):
        adapter, pauses = wire.adapter(self.backend, body), self.pauses
        if self.is_paused:
            return [wire.error_event(503, "Generation is paused.")]
        if adapter and adapter not in self.adapters:
            return [wire.error_event(404, f"There is no adapter {adapter}.")]
        changes = self.adapters[adapter] if adapter else {}

        def logits(ids):
            with self.lock, torch.no_grad():
                if self.is_dead or self.asleep:
                    raise Died
                if tuple(ids) not in self.cache:
                    weights = {
                        name: self.model.get_parameter(name) + change for name, change in changes.items()
                    }
                    output = torch.func.functional_call(self.model, weights, torch.tensor([ids]))
                    self.cache[tuple(ids)] = output.logits[0, -1]
                return self.cache[tuple(ids)]

        def experts(ids):
            with self.lock:
                chosen = chosen_experts(self.model, ids)
            rows = numpy.zeros((len(ids), len(self.model.model.layers), chosen.shape[2]), dtype=int)
            rows[:, [hasattr(layer.mlp, "experts") for layer in self.model.model.layers]] = chosen
            return rows

        return wire.events(
            self.backend,
            body,
            logits,
            lambda: self.version,
            lambda: self.pauses != pauses,
            experts=experts if self.option("enable-return-routed-experts") else None,
            is_masking=bool(self.option("return-sampling-mask")),
        )


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        double, (path, _, query) = self.server.double, self.path.partition("?")
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if double.key and self.headers["Authorization"] != f"Bearer {double.key}":
            return self.reply(401, {})
        double.calls.append(self.path)
        try:
            fault = double.faults.get(path)
            if reply := fault(body) if callable(fault) else fault:
                self.reply(*reply)
            elif body.get("stream"):
                self.stream(double.events(body))
            else:
                self.reply(200, double.answer(path, query, body))
        except Refusal as error:
            self.reply(400, {"success": False, "message": str(error)})
        except NotImplementedError:
            self.reply(500, wire.error_event(500, "The method is not implemented."))
        except Died:
            double.die()
        except ConnectionError:
            pass

    do_POST = do_GET

    def start(self, status, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def reply(self, status, body):
        self.start(status, "application/json")
        self.wfile.write(json.dumps(body).encode())

    def stream(self, events):
        self.start(200, "text/event-stream")
        for event in events:
            self.wfile.write(wire.sse(event))
        self.wfile.write(wire.DONE)

    def log_message(self, *_):
        pass


def from_command(arguments, address, variables):
    backend = "sglang" if "archspan_sglang" in arguments else "vllm"
    folder = next(word.removeprefix("--model-path=") for word in arguments if word.endswith("/model"))
    key = variables.get("VLLM_API_KEY") or variables["ARCHSPAN_SERVER_KEY"]
    return Double(backend, folder, arguments, address, key)


@contextmanager
def launching(prepare=lambda number, double: None):
    """Servers that a run launches are doubles in this process. Gives the list of those started so far."""
    doubles = []

    def start(host, python, arguments, variables, log):
        host.double = from_command(arguments, (host.address, 0), variables)
        prepare(len(doubles), host.double)
        doubles.append(host.double)
        return host.double.url

    def stop(host):
        if double := vars(host).pop("double", None):
            double.die()

    def last_words(host):
        return "Killed" if "double" in vars(host) and host.double.is_dead else None

    with mock.patch.multiple(Host, start=start, stop=stop, last_words=last_words):
        yield doubles


def launcher(folder):
    """For rollout.servers.python: it starts a double as a process of its own."""
    path = folder / "double"
    path.write_text(
        f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{Path(__file__).parents[1]}" exec {sys.executable} -m rollout.doubles "$@"\n'
    )
    path.chmod(0o755)
    return path


def main():
    """If the file that DOUBLE_DIES_AT names holds its version, the first to see that is killed in the next update."""
    options = dict(word[2:].split("=", 1) for word in sys.argv if re.match("--(host|port)=", word))
    double = from_command(sys.argv, (options["host"], int(options["port"])), os.environ)
    print(f"Listening at {double.url} with {' '.join(sys.argv[1:])}", flush=True)
    print(f"Gloo's interface is {os.environ.get('GLOO_SOCKET_IFNAME')}", flush=True)
    fuse = Path(os.environ.get("DOUBLE_DIES_AT", "/nowhere"))

    def on_bucket(tensors):
        try:
            if fuse.read_text() == double.version:
                fuse.unlink()
                weights = list(double.model.parameters())
                print(f"Killed with {len(list(tensors))} of {len(weights)} tensors", flush=True)
                os.kill(os.getpid(), 9)
        except FileNotFoundError:
            pass
        return tensors

    def on_request(body):
        print(f"Sampling at version {double.version}", flush=True)

    double.on_bucket = on_bucket
    double.faults = dict.fromkeys(["/inference/v1/generate", "/generate"], on_request)
    threading.Event().wait()


if __name__ == "__main__":
    main()
