"""Each server's environment, and the command that starts it on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from serving_peers.models import PRETRAINED

HERE = Path(__file__).resolve().parent
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
HOST_PACKAGES = sysconfig.get_path("purelib")

REQUIREMENTS = {
    # Only the tritonserver binary is used. Its Python backend returns empty tensors under NumPy 2.
    "triton": ["--no-deps", "nvidia-pytriton==0.7.0", "numpy<2"],
    "kserve": ["kserve==0.21.*"],
    "mlserver": ["mlserver==1.7.1", "uvloop==0.21.*"],
}


def prepare(peer, peers):
    """Create the peer's environment, unless it is there. It borrows torch and transformers from this one."""
    home, uv = peers / peer, peers / "uv" / "bin" / "uv"
    stamp, wanted = home / "requirements.json", json.dumps([REQUIREMENTS[peer], HOST_PACKAGES])
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing {peer} in {home}", file=sys.stderr)
    if not uv.exists():
        subprocess.run([sys.executable, "-m", "venv", peers / "uv"], check=True)
        subprocess.run([uv.with_name("pip"), "install", "-q", "uv"], check=True)
    subprocess.run([uv, "venv", "-q", "--allow-existing", "--python", sys.executable, home], check=True)
    subprocess.run([uv, "pip", "install", "-q", "--python", home / "bin" / "python", *REQUIREMENTS[peer]], check=True)
    (_packages(home) / "host.pth").write_text(HOST_PACKAGES)
    if peer == "triton":
        triton = _packages(home) / "pytriton" / "tritonserver"
        stub = triton / "python_backend_stubs" / PYTHON / "triton_python_backend_stub"
        Path(shutil.copy(stub, triton / "backends" / "python")).chmod(0o755)
    stamp.write_text(wanted)


def _packages(home):
    return home / "lib" / f"python{PYTHON}" / "site-packages"


@dataclass
class Launch:
    """`command` and `environment` for one server of one model, named `net`, with its gRPC on `port`."""

    server: str
    model: str
    folder: str
    """A pretrained model's files."""
    peers: Path
    scratch: Path

    def __post_init__(self):
        self.port, self._http_port = _free_port(), _free_port()
        self._home = self.peers / self.server
        self.environment = {"BENCH_MODEL": self.model, "BENCH_FOLDER": self.folder, "PYTHONPATH": str(HERE.parent)}
        self.command = list(map(str, getattr(self, f"_{self.server}")()))

    def _sidecar(self):
        spec = self.folder or f"serving_peers.models:{'small' if self.model == 'small' else 'Wide'}"
        ports = ["--grpc-port", self.port, "--http-port", self._http_port]
        return [sys.executable, "-m", "sidecar", "serve", spec, "--name", "net", "--device", "cpu", *ports]

    def _grpcio(self):
        return [sys.executable, "-m", "serving_peers.bare_grpcio", f"127.0.0.1:{self.port}"]

    def _kserve(self):
        ports = ["--grpc_port", self.port, "--http_port", self._http_port]
        return [self._home / "bin" / "python", "-m", "serving_peers.kserve_server", *ports]

    def _mlserver(self):
        """Tuned: no worker processes, metrics or request logs, all of which slow it down."""
        ports = {"grpc_port": self.port, "http_port": self._http_port}
        settings = {"host": "127.0.0.1", "parallel_workers": 0, "debug": False, "metrics_endpoint": None, **ports}
        model = {"name": "net", "implementation": "serving_peers.mlserver_runtime.Runtime"}
        (self.scratch / "settings.json").write_text(json.dumps(settings))
        (self.scratch / "model-settings.json").write_text(json.dumps(model))
        return [self._home / "bin" / "mlserver", "start", self.scratch]

    def _triton(self):
        inputs = {
            "small": {"input": ("FP32", [64])},
            "wide": {"input": ("FP32", [3, 224, 224])},
            "resnet": {"pixel_values": ("FP32", [3, 224, 224])},
            "distilbert": dict.fromkeys(("input_ids", "attention_mask"), ("INT64", [-1])),
        }[self.model]
        config = ['backend: "python"', "max_batch_size: 64", "dynamic_batching {}", "instance_group {kind: KIND_CPU}"]
        config += [
            f'input {{name: "{key}" data_type: TYPE_{kind} dims: {dims}}}' for key, (kind, dims) in inputs.items()
        ]
        config += [f'output {{name: "output" data_type: TYPE_FP32 dims: [{-1 if self.model in PRETRAINED else 64}]}}']
        version = self.scratch / "models" / "net" / "1"
        version.mkdir(parents=True)
        shutil.copy(HERE / "triton_model.py", version / "model.py")
        (version.parent / "config.pbtxt").write_text("\n".join(config))
        shutil.copytree(HERE, version / HERE.name)
        # Its Python ignores PYTHONPATH, and takes its packages from the first `python3` on PATH.
        self.environment |= {
            "PATH": f"{self._home / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
        }
        triton = _packages(self._home) / "pytriton" / "tritonserver"
        return [
            triton / "bin" / "tritonserver",
            f"--model-repository={self.scratch / 'models'}",
            f"--backend-directory={triton / 'backends'}",
            "--grpc-address=127.0.0.1",
            f"--grpc-port={self.port}",
            "--allow-http=false",
            "--allow-metrics=false",
            "--exit-timeout-secs=2",
        ]


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
