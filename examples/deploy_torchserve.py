"""Serve an engine with TorchServe on this machine, ask it once, and stop it. It needs Java 17."""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import trt_quant

folder = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp()).resolve()
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)).eval()
quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False))
compiled = trt_quant.compile(model, [trt_quant.Input(min_shape=(1, 64), max_shape=(8, 64))])
compiled.save(folder / "classifier.trtq", simulator=True)


def run(*arguments):
    # TorchServe keeps its pid file in the temporary folder, so --stop finds this server and no other.
    environment = {**os.environ, "TMPDIR": str(folder), "TEMP": str(folder)}
    with open(folder / "output.log", "a") as log:
        subprocess.run(
            [sys.executable, "-m", *arguments], cwd=folder, env=environment, stdout=log, check=True
        )


simulate = [] if torch.cuda.is_available() else ["--simulate"]
run("trt_quant", "package", "classifier.trtq", "--for", "torchserve", "-o", "store", *simulate)

listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(5)]
ports = [listener.getsockname()[1] for listener in listeners]
(folder / "config.properties").write_text(f"""
inference_address=http://127.0.0.1:{ports[0]}
management_address=http://127.0.0.1:{ports[1]}
metrics_address=http://127.0.0.1:{ports[2]}
grpc_inference_port={ports[3]}
grpc_management_port={ports[4]}
default_workers_per_model=1
disable_system_metrics=true
""")
for listener in listeners:
    listener.close()

x = torch.randn(3, 64)
run(
    "ts.model_server", "--start", "--ncs", "--disable-token-auth", "--model-store", "store", "--models", "all"
)
try:
    connection = http.client.HTTPConnection("127.0.0.1", ports[0], timeout=300)
    for _ in range(120):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", ports[0])) == 0:
                break
        time.sleep(0.5)
    connection.request("POST", "/predictions/classifier", json.dumps({"input": x.tolist()}))
    scores = torch.tensor(json.load(connection.getresponse()))
finally:
    run("ts.model_server", "--stop", "--foreground")
print(f"Largest difference from the model: {(scores - model(x)).abs().max():.1e}")
