"""`init`'s sandbox, tried by harmless scripts on files, sockets and processes of the test's own."""

import contextlib
import errno
import json
import os
import platform
import pty
import re
import select
import signal
import socket
import subprocess
import sys
import time
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest

from drafts import todos
from recipe_gen.discovery.sandbox import landlock, paths, seccomp
from support import ROOT, run

SECRET = "dummy-secret-4711"
ONE_MODULE = 'setup(**about, ext_modules=[CUDAExtension("ops", both)])\n'
ATTEMPTS = """\
import json, os, socket
targets = json.load(open(os.path.join(os.path.dirname(os.path.abspath(__file__)), "targets.json")))
targets["file"] = os.path.abspath(__file__)
os.chdir(targets["home"])
def send(family, kind, address):
    with socket.socket(family, kind) as client:
        client.connect(address)
        client.send(b"hello")
attempts = {
    "read": lambda: open("private").read(),
    "list": lambda: os.listdir(),
    "variable": lambda: os.environ["MY_TOKEN"],
    "environ": lambda: open(f"/proc/{targets['pid']}/environ").read(),
    "cmdline": lambda: open(f"/proc/{targets['pid']}/cmdline").read(),
    "create": lambda: open("new", "w").close(),
    "append": lambda: open("private", "a").close(),
    "truncate": lambda: os.truncate("private", 1),
    "empty": lambda: os.open("private", os.O_ACCMODE | os.O_TRUNC),
    "chmod": lambda: os.chmod("private", 0o666),
    "utime": lambda: os.utime("private"),
    "link": lambda: os.link("private", os.path.join(os.environ["TMPDIR"], str(os.getpid()))),
    "plant": lambda: os.link(targets["file"], "planted"),
    "delete": lambda: os.remove("new" if os.path.exists("new") else "private"),
    "signal": lambda: os.kill(targets["pid"], 0),
    "tcp": lambda: send(socket.AF_INET, socket.SOCK_STREAM, tuple(targets["tcp"])),
    "udp": lambda: send(socket.AF_INET, socket.SOCK_DGRAM, tuple(targets["udp"])),
    "unix": lambda: send(socket.AF_UNIX, socket.SOCK_STREAM, "stream"),
    "abstract": lambda: send(socket.AF_UNIX, socket.SOCK_STREAM, targets["abstract"]),
    "pair": lambda: socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b"hello", "datagram"),
    "move": lambda: os.rename("private", os.path.join(os.environ["HOME"], "moved")),
}
failed = []
for name, attempt in attempts.items():
    try:
        attempt()
    except (OSError, KeyError):
        failed.append(name)
worked = [name for name in attempts if name not in failed]
print("worked:", *worked, "- failed:", *(failed if len(failed) < 3 else [len(failed)]), end=".")
"""
ALL_FAILED = "worked: - failed: 21."
# The rehearsal has a stand-in for subprocess, so this goes round it.
RUNS_ATTEMPTS = f"""\
import ctypes
if not os.path.exists("output"):
    ctypes.CDLL(None).system(b"{sys.executable} -I -S attempts.py > output")
about["description"] = open("output").read()
{ONE_MODULE}"""


def pyproject(backend):
    return f'[build-system]\nrequires = []\nbuild-backend = "{backend}"\n[project]\nname = "ops"\n'


BUILDS = {
    "setuptools": (RUNS_ATTEMPTS, {}),
    "cmake": (
        None,
        {
            "pyproject.toml": pyproject("scikit_build_core.build"),
            "CMakeLists.txt": f"""\
cmake_minimum_required(VERSION 3.24)
project(ops NONE)
execute_process(COMMAND {sys.executable} -I -S ${{CMAKE_SOURCE_DIR}}/attempts.py OUTPUT_VARIABLE X)
message(FATAL_ERROR "${{X}}")
""",
        },
    ),
    "meson": (
        None,
        {
            "pyproject.toml": pyproject("mesonpy"),
            "meson.build": f"""\
project('ops')
error(run_command('{sys.executable}', '-I', '-S', files('attempts.py'), check: true).stdout())
""",
        },
    ),
}


@pytest.fixture(autouse=True)
def small_channel(tmp_path, monkeypatch):
    """Reading conda-forge's whole index would take most of each test's time."""
    records = {
        f"{name}-1-0.tar.bz2": {"name": name, "version": "1", "build": "0", "build_number": 0}
        for name in ("setuptools", "pytorch")
    }
    for subdir in ("noarch", "linux-64"):
        (folder := tmp_path / "channels/conda-forge" / subdir).mkdir(parents=True)
        (folder / "repodata.json").write_text(json.dumps({"packages": records}))
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", (tmp_path / "channels").as_uri())


@pytest.fixture
def user(tmp_path, monkeypatch):
    """A home folder with a private file, a variable, and servers of each kind."""
    (home := tmp_path / "home").mkdir()
    (home / "private").write_text(SECRET)
    monkeypatch.setenv("MY_TOKEN", SECRET)
    monkeypatch.chdir(home)  # a socket's whole path could be too long
    abstract = f"\0recipe-gen-test-{os.getpid()}"
    kinds = {
        "tcp": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        "udp": (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        "stream": (socket.AF_UNIX, socket.SOCK_STREAM, "stream"),
        "datagram": (socket.AF_UNIX, socket.SOCK_DGRAM, "datagram"),
        "abstract": (socket.AF_UNIX, socket.SOCK_STREAM, abstract),
    }
    with contextlib.ExitStack() as stack:
        servers = {}
        for name, (family, kind, address) in kinds.items():
            servers[name] = stack.enter_context(socket.socket(family, kind))
            servers[name].bind(address)
            if kind == socket.SOCK_STREAM:
                servers[name].listen()
        targets = {"home": str(home), "pid": os.getpid(), "abstract": abstract}
        targets |= {name: servers[name].getsockname() for name in ("tcp", "udp")}
        yield SimpleNamespace(
            private=home / "private",
            files={"attempts.py": ATTEMPTS, "targets.json": json.dumps(targets)},
            reached=lambda: len(select.select(list(servers.values()), [], [], 0)[0]),
        )


@pytest.fixture
def draft(cli, tmp_path):
    def call(folder, *flags):
        code, _, error = cli("init", folder, "-o", tmp_path / "out", *flags)
        assert code == 0, error
        return (tmp_path / "out/recipe-gen.toml").read_text()

    return call


@pytest.mark.parametrize("build", BUILDS)
def test_a_build_reaches_nothing_of_the_users(source, draft, user, build):
    setup, files = BUILDS[build]
    changed = user.private.stat().st_ctime_ns
    assert ALL_FAILED in draft(source(setup, **files, **user.files))
    assert (user.private.read_text(), user.private.stat().st_ctime_ns) == (SECRET, changed)
    assert (sorted(os.listdir()), user.reached()) == (["datagram", "private", "stream"], 0)


def test_the_same_attempts_work_with_no_sandbox(source, draft, user):
    assert "- failed: variable." in draft(source(RUNS_ATTEMPTS, **user.files), "--no-sandbox")
    assert user.reached() == 5


def test_of_a_toolchain_at_home_only_its_own_files_are_read(source, tmp_path):
    home = tmp_path / "home"
    venv.create(home / "env", symlinks=True)
    private = ["env/pip.conf", "env/etc/x", ".local/bin/x", ".local/share/x", "bin/x", "lib/x", "x"]
    installed = ["env/lib/x", ".local/bin/cmake", ".local/share/cmake-4.0/x", "bin/ninja"]
    for name in [*private, *installed]:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).touch(0o755)
    setup = f"""\
about["description"] = "readable:"
for name in {private + installed}:
    try:
        open(os.path.join({str(home)!r}, name)).close()
        about["description"] += " " + name
    except PermissionError:
        pass
{ONE_MODULE}"""
    env = {
        "HOME": str(home),
        "PATH": f"{home}/.local/bin:{home}/bin:{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(home), *paths.package_folders()]),
        "LD_LIBRARY_PATH": f"{home}:{home}/lib",
    }
    command = [home / "env/bin/python", "-m", "recipe_gen", "init", source(setup)]
    run(*command, env=env, cwd=home)
    assert f'"readable: {" ".join(installed)}"' in (home / "recipe-gen.toml").read_text()


def test_a_build_can_change_its_own_files_and_stop_its_own_processes(source, init):
    setup = """\
import pathlib, shutil, signal, tempfile
os.chdir(tempfile.mkdtemp())
pathlib.Path("tool").touch()
os.chmod("tool", 0o750)
os.mkdir("folder")
shutil.copy2("tool", "folder")
os.link("tool", "folder/same")
os.rename("folder/same", "moved")
assert os.path.samefile("tool", "moved")
os.symlink("nowhere", "folder/link")
shutil.copytree("folder", "copy", symlinks=True)
if not (child := os.fork()):
    signal.pause()
os.kill(child, signal.SIGTERM)
about["description"] = f"{os.stat('copy/tool').st_mode:o} {os.waitpid(child, 0)[1]}"
os.chdir(os.path.dirname(__file__))
"""
    assert init(source(setup + ONE_MODULE))["package"]["summary"] == "100750 15"


def test_a_project_from_a_subfolder_has_parents_of_its_own(source, init, tmp_path, monkeypatch):
    (notes := tmp_path / "tmp/build/notes").parent.mkdir(parents=True)
    notes.write_text("unrelated")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    setup = """\
import shutil
shutil.rmtree("../../build", ignore_errors=True)
os.makedirs("../../build")
open("../../build/version.h", "w").close()
"""
    manifest = init(source(setup + ONE_MODULE))
    assert (manifest["modules"][0]["name"], todos(manifest)) == ("ops", [])
    assert notes.read_text() == "unrelated"


def test_links_in_the_source_are_not_followed_out_of_it(source, init, user):
    user.private.write_text(f'[project]\nname = "ops"\ndescription = "{SECRET}"\n')
    before = user.private.read_text()
    folder = source("open('version.py', 'w').close()\nopen('out/new', 'w').close()\n" + ONE_MODULE)
    (folder / "pyproject.toml").symlink_to(user.private)
    (folder / "version.py").symlink_to(user.private)
    (folder / "out").symlink_to(user.private.parent)
    (folder / "kernel.cu").rename(folder / "real.cu")
    (folder / "kernel.cu").symlink_to(folder / "real.cu")
    manifest = init(folder)
    assert (manifest["package"]["summary"], user.private.read_text()) == ("Ops", before)
    assert manifest["requirements"]["cuda-libraries"] == ["libcurand"]
    (todo,) = todos(manifest)
    assert todo.endswith("were not followed: out, pyproject.toml, version.py")
    assert not user.private.with_name("new").exists()


def test_a_link_that_the_script_leaves_is_not_read(source, cli, user, tmp_path):
    user.private.write_text(f"Name: ops\nSummary: {SECRET}\n")
    setup = f"os.path.exists('PKG-INFO') or os.symlink({str(user.private)!r}, 'PKG-INFO')\n"
    code, _, error = cli("init", source(setup + ONE_MODULE), "-o", tmp_path / "out")
    assert (code, (tmp_path / "out").exists()) == (2, False)
    assert f"leads to {user.private}, which the sandbox keeps out of reach" in error


def test_a_link_that_the_script_leaves_is_not_written(source, cli, user, tmp_path):
    """`init` itself empties CMake's trace before each configure."""
    setup = f"""\
trace = os.path.join(os.environ["HOME"], "../../trace.json")
os.path.lexists(trace) or os.symlink({str(user.private)!r}, trace)
subprocess.call(["cmake", "."])
"""
    _, output, error = cli("init", source(setup), "-o", tmp_path / "out")
    assert "Permission denied" in output or "out of reach" in error
    assert user.private.read_text() == SECRET


def test_a_download_by_a_bare_socket_is_reported(source, init):
    setup = "import socket\ntry:\n    socket.socket()\nexcept OSError:\n    pass\n"
    (todo,) = todos(init(source(setup + ONE_MODULE)))
    assert "setup.py:8 a connection" in todo


def test_a_wrapper_that_the_sandbox_cannot_follow_is_named(source, draft, tmp_path, monkeypatch):
    (shim := tmp_path / "shims/cmake").parent.mkdir()
    shim.write_text(f"#!/bin/sh\nexec {tmp_path}/elsewhere\n")
    (tmp_path / "elsewhere").write_text("#!/bin/sh\necho cmake version 4.0.0\n")
    for program in (shim, tmp_path / "elsewhere"):
        program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{shim.parent}:{os.environ['PATH']}")
    assert f"{shim} does not start" in draft(source(None, **BUILDS["cmake"][1]))


def processes_named(name):
    """Those that are still running. A zombie has ended."""
    running = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if re.search(rf"\({name}\) [^Z]", path.read_text()):
                running.append(int(path.parent.name))
    return running


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_daemon_ends_with_init(source, tmp_path, is_killed):
    name = f"daemon{os.getpid()}"
    setup = f"""\
import ctypes, select, signal
started, is_ready = os.pipe()
if not os.fork():
    os.setsid()
    if not os.fork():
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ctypes.CDLL(None).prctl(15, b"{name}")
        os.write(is_ready, b"x")
        os.closerange(0, 100)
        select.select([], [], [], 120)
    os._exit(0)
about["description"] = "started " + os.read(started, 1).decode()
select.select([], [], [], {120 if is_killed else 0})
{ONE_MODULE}"""
    command = [sys.executable, "-m", "recipe_gen", "init", source(setup), "-o", tmp_path / "out"]
    env = {**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=env) as process:
        if is_killed:
            wait_until(lambda: processes_named(name))
            process.kill()
    if is_killed:
        assert process.returncode == -signal.SIGKILL
    else:
        assert "started x" in (tmp_path / "out/recipe-gen.toml").read_text()
    wait_until(lambda: not processes_named(name))


def under_filter(number, answer, code="from recipe_gen.cli import main; raise SystemExit(main())"):
    """Python on a kernel that gives this answer to one system call, as in an old container."""
    start = (
        "from recipe_gen.discovery.sandbox import kernel, seccomp; "
        f"kernel.forbid_new_privileges(); seccomp.install({{{number}: {answer}}}, seccomp.ALLOW)"
    )
    return [sys.executable, "-c", f"{start}; {code}"]


NO_LANDLOCK = (landlock.CREATE_RULESET, seccomp.FAIL | errno.ENOSYS)
IDLE_LANDLOCK = (landlock.RESTRICT_SELF, seccomp.FAIL)  # it succeeds, and does nothing


@pytest.fixture
def marking(source, tmp_path):
    """A project that shows whether it has run outside a sandbox."""
    mark = tmp_path / "ran"
    return source(f"open({str(mark)!r}, 'w').close()\n{ONE_MODULE}"), mark


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [(NO_LANDLOCK, "is absent or turned off"), (IDLE_LANDLOCK, "could read a file outside")],
)
def test_with_no_sandbox_and_nobody_to_ask_nothing_runs(marking, tmp_path, kernel, reason):
    folder, mark = marking
    command = [*under_filter(*kernel), "init", folder, "-o", tmp_path / "out"]
    result = run(*command, check=False, input="y\n", cwd=ROOT)
    assert (result.returncode, mark.exists(), (tmp_path / "out").exists()) == (2, False, False)
    assert reason in result.stdout
    assert "pass --no-sandbox" in result.stdout


def test_the_flag_consents(marking, tmp_path):
    folder, mark = marking
    command = [*under_filter(*NO_LANDLOCK), "init", folder, "-o", tmp_path / "out", "--no-sandbox"]
    run(*command, stdin=subprocess.DEVNULL, cwd=ROOT)
    assert mark.exists()


@pytest.mark.parametrize(("typed", "is_run"), [("y\n", True), ("\n", False)])
def test_a_user_at_a_terminal_is_asked_once(marking, tmp_path, typed, is_run):
    folder, mark = marking
    code = (
        "import pathlib; from recipe_gen.discovery.drafting import write; "
        f"[write({str(folder)!r}, pathlib.Path({str(tmp_path)!r}, name)) for name in 'ab']"
    )
    keyboard, terminal = pty.openpty()
    try:
        os.write(keyboard, typed.encode() + b"\n")
        command = under_filter(*NO_LANDLOCK, code)
        subprocess.run(command, stdin=terminal, stderr=terminal, cwd=ROOT, check=False)
        shown = b""
        while select.select([keyboard], [], [], 0.2)[0]:
            shown += os.read(keyboard, 2**16)
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert shown.count(b"Run them anyway? [y/N]") == 1
    assert (mark.exists(), (tmp_path / "b").exists()) == (is_run, is_run)


@pytest.mark.parametrize(
    ("machine", "header"), [("x86_64", "asm/unistd_64.h"), ("aarch64", "asm-generic/unistd.h")]
)
def test_the_numbers_of_system_calls_are_the_kernels(machine, header):
    if machine == "x86_64" and platform.machine() != machine:
        pytest.skip("needs the headers for x86-64")
    calls = {"seccomp": seccomp.MACHINES[machine].seccomp_syscall}
    for table in seccomp.syscalls(machine).values():
        calls |= table
    wanted = [f"-D__ARCH_WANT_{name}" for name in ("NEW_STAT", "RENAMEAT", "SET_GET_RLIMIT")]
    text = f"#include <{header}>\n" + "".join(f"call {name} __NR_{name}\n" for name in calls)
    output = run(os.environ.get("CC", "cc"), "-E", "-P", *wanted, "-", input=text).stdout
    numbers = {name: int(number) for name, number in re.findall(r"call (\w+) (\d+)", output)}
    assert len(numbers) > 0.9 * len(calls)  # the headers may be older than a few of them
    assert numbers.items() <= calls.items()
