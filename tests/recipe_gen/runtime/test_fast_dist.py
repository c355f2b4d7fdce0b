"""One fast build, spread over two sccache-dist workers on this machine."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest

from benchmarks.builds import same
from support import run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.getuid() or not shutil.which("bwrap"), reason="needs root and bubblewrap"
    ),
]
TOKEN = 'type = "token"\ntoken = "local"'


def address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def configs(folder):
    """Each program's role, and its settings."""
    url = f'scheduler_url = "http://{(scheduler := address())}"'
    yield (
        "scheduler",
        f'public_addr = "{scheduler}"\n[client_auth]\n{TOKEN}\n[server_auth]\n{TOKEN}',
    )
    for name in "ab":
        builder = f'build_dir = "{folder}/build-{name}"\nbwrap_path = "{shutil.which("bwrap")}"'
        place = f'cache_dir = "{folder}/tools-{name}"\npublic_addr = "{address()}"\n{url}'
        yield (
            "server",
            f'{place}\n[builder]\ntype = "overlay"\n{builder}\n[scheduler_auth]\n{TOKEN}',
        )
    yield "client", f'[dist]\n{url}\ncache_dir = "{folder}/tools"\n[dist.auth]\n{TOKEN}'


@pytest.fixture
def cluster(tmp_path):
    """The environment of a client. conda-forge's sccache has no sccache-dist, and PyPI's has."""
    run(sys.executable, "-m", "pip", "install", "--target", tmp_path / "dist", "sccache")
    program = tmp_path / "dist/bin/sccache-dist"
    with contextlib.ExitStack() as stack:
        for number, (role, text) in enumerate(configs(tmp_path)):
            (config := tmp_path / f"{number}.toml").write_text(text)
            if role != "client":
                log = stack.enter_context((tmp_path / f"{role}-{number}.log").open("w"))
                env = {**os.environ, "SCCACHE_NO_DAEMON": "1", "SCCACHE_LOG": "debug"}
                process = subprocess.Popen([program, role, "--config", config], env=env, stderr=log)
                stack.enter_context(process)
                stack.callback(process.kill)
                time.sleep(2)
        path = f"{program.parent}:{os.environ['PATH']}"
        yield {"SCCACHE_CONF": str(config), "PATH": path, "MAX_JOBS": "8"}


def test_two_workers_give_the_local_kernels(cluster, fast, forced, tmp_path):
    for number in range(4):
        source = f"__global__ void k{number}(float* x) {{ *x = sinf(*x) + {number}; }}"
        (tmp_path / f"{number}.cu").write_text(source)
    build = "seq 0 3 | xargs -P 4 -I N nvcc -Xcompiler -fPIC -c N.cu -o N.o; nvcc -shared ?.o -o $0"
    forced("sh", "-ec", build, "plain.so")
    output = fast("sh", "-ec", build, "spread.so", env=cluster)
    assert "and 24 ran on other machines" in output
    assert all("Returning result" in log.read_text() for log in tmp_path.glob("server-*.log"))
    assert len(same.kernels(tmp_path / "plain.so")) == 8
    assert same.kernels(tmp_path / "spread.so") == same.kernels(tmp_path / "plain.so")
