"""`verify` and `replay` leave the user's files alone, on each kind of host."""

import functools
import os
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from tests.harness.cli import COMMAND, NUMPY_JOB, edited
from tests.harness.processes import DEADLINE, ROOT, Process, eventually

pytestmark = pytest.mark.slow

AS_A_USER = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
FORBID = 'for kind in mnt user; do echo 0 >/proc/sys/user/max_${kind}_namespaces; done; exec "$@"'
#: What to start a command with, so that it runs as on such a host. The limits hold only inside the new namespace.
HOSTS = {
    "this one": [],
    "without privileges": AS_A_USER,
    "without namespaces": ["unshare", "--user", "--map-root-user", "sh", "-ec", FORBID, "sh"],
}
LOG = "    run.log(loss=weights.sum())\n"


@functools.cache
def has_namespaces():
    return (
        subprocess.run(["sh", "-c", "unshare --user --map-root-user --mount true"], capture_output=True).returncode == 0
    )


@pytest.fixture(params=HOSTS)
def host(request):
    """Where there are no namespaces, this host is the one without them."""
    return HOSTS[request.param] if has_namespaces() else []


@pytest.fixture
def home(tmp_path):
    """A project, and a folder beside it. Each has the same files."""
    for folder in tmp_path / "home/project", tmp_path / "home/outside":
        for name in ("log", "model", "shell", "c", ".cache/features", "old/deep/model", "moved/model", "private/notes"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text("mine")
        (folder / "private").chmod(0o700)
        (folder / "latest").symlink_to(folder / "model")
        with closing(sqlite3.connect(folder / "study.db")) as database:
            database.executescript("create table trials (loss); insert into trials values (1)")
    (tmp_path / "tmp").mkdir()
    return tmp_path / "home"


def look(folder):
    def one(path):
        found = path.lstat()
        return found.st_mode, found.st_mtime_ns, path.is_file() and path.read_bytes()

    return {str(path.relative_to(folder)): one(path) for path in folder.rglob("*")}


def start(host, home, *arguments):
    env = {"TMPDIR": home.parent / "tmp", "XDG_CACHE_HOME": home / "outside/.cache", "PYTHONDONTWRITEBYTECODE": 1}
    return Process([*host, *COMMAND, *arguments], env, cwd=home / "project")


def verify(host, home):
    return start(host, home, "verify", "--steps=4", "--kill-at=2", "--", sys.executable, "train.py", "runs/a")


#: It checks that each launch starts from the originals, and sees its own changes.
VANDAL = """
import bz2, ctypes, glob, pathlib, pickle, shutil, sqlite3, subprocess, tempfile
from dist_repro.verify.plan import View, current
def in_python(here):
    assert not (here / "result").exists() and (here / "model").read_text() == "mine"
    (here / "result").touch()
    with pickle.loads(pickle.dumps(open))(here / "log", "a") as file:
        file.write(" and more")
    (here / "latest").write_text("early")
    assert [(here / name).read_text() for name in ("log", "model")] == ["mine and more", "early"]
    bz2.open(here / ".cache/features", "a").close()
    shutil.rmtree(here / "old")
    os.rename(here / "moved", here / "elsewhere")
    (here / "elsewhere/model").write_text("early")
    shutil.move(here / "private", here / "private.old")
    shutil.copytree(here / "private.old", here / "again")
    os.chmod(here / "shell", 0o600)
    os.replace(tempfile.mkstemp()[1], here / "atomic")
    with sqlite3.connect(here / "study.db") as database:
        assert database.execute("delete from trials").rowcount == 1
    seen = {os.path.relpath(os.path.join(top, name), here) for top, _, names in os.walk(here) for name in names}
    assert seen >= {"elsewhere/model", "again/notes", "atomic"} and "old/deep/model" not in seen, seen
    assert len(glob.glob(f"{here}/*/notes")) == len(list(here.rglob("notes"))) == 2 and not (here / "c").is_symlink()

def in_c(path):
    library = ctypes.CDLL(None)
    assert library.close(library.open(os.fsencode(path), os.O_WRONLY | os.O_TRUNC)) == 0

if run.steps_done == 0:
    in_python(pathlib.Path.cwd())
    in_python(pathlib.Path(HOME, "outside"))
    in_c("c"), os.system("rm -r .cache")
    subprocess.run("echo trial > shell", shell=True, cwd=f"{HOME}/project", check=True)
    if os.path.ismount(View(*current().view).private):  # an overlay covers these too
        in_c(f"{HOME}/outside/c"), os.system(f"rm -r {HOME}/outside/log {HOME}/project/log")
"""


def vandal(home, *changes):
    code = f"HOME = {str(home)!r}\n{VANDAL}"
    return edited(home / "project", NUMPY_JOB, ("run.resume()\n", "run.resume()\n" + code), *changes)


def test_nothing_that_the_script_does_reaches_an_original(host, home):
    vandal(home)
    before = look(home)
    output = verify(host, home).finish()
    assert look(home) == before and not list((home.parent / "tmp").iterdir())
    assert output.index("script's own") < output.index("The straight run")
    if has_namespaces():
        assert ("overlay of the file system" in output) == (host is not HOSTS["without namespaces"]), output


def waits_for(server):
    address = server.getsockname()
    return f"    try: __import__('socket').create_connection({address}).recv(1)\n    except OSError: pass\n"


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.settimeout(DEADLINE)
        yield listening


def test_what_another_job_writes_meanwhile_stays(host, home, server):
    places = [home / "project", home / "outside"]
    writes = "".join(f"    open('{place}/{name}', 'a').write('trial')\n" for place in places for name in ("log", "new"))
    edited(home / "project", NUMPY_JOB, (LOG, writes + waits_for(server)))
    job = verify(host, home)
    paused, _ = server.accept()
    server.close()
    for place in places:
        with open(place / "log", "a") as log:
            log.write(" and theirs")
        (place / "new").write_text("theirs")
    before = look(home)
    paused.close()
    job.finish()
    assert look(home) == before


def test_a_killed_verify_leaves_no_change_no_copy_and_no_process(host, home, server):
    vandal(home, (LOG, waits_for(server)))
    before = look(home)
    job = verify(host, home)
    paused, _ = server.accept()
    children = psutil.Process(job.popen.pid).children(recursive=True)
    job.popen.kill()
    job.popen.wait()
    eventually(lambda: not list((home.parent / "tmp").iterdir()), lambda: os.listdir(home.parent / "tmp"))
    eventually(lambda: not any(one.is_running() and one.status() != "zombie" for one in children), lambda: children)
    paused.close()
    assert look(home) == before


def test_a_download_into_the_cache_is_made_once_and_is_not_left_behind(host, home, server):
    download = (
        "model = os.path.join(os.environ['XDG_CACHE_HOME'], 'hub/model')\n"
        "if not os.path.exists(model):\n"
        "    os.makedirs(os.path.dirname(model)); open(model, 'w').close()\n"
        f"    __import__('socket').create_connection({server.getsockname()}).close()\n"
        "assert os.system(f'test -f {model}') == 0\n"
    )
    edited(home / "project", NUMPY_JOB, ("run.resume()\n", "run.resume()\n" + download))
    before = look(home)
    verify(host, home).finish()
    server.accept()[0].close()
    server.setblocking(False)
    with pytest.raises(BlockingIOError):
        server.accept()
    assert look(home) == before


def test_replay_is_kept_away_too(host, home):
    Process([sys.executable, edited(home / "project", NUMPY_JOB), "runs/a"], cwd=home / "project").finish()
    vandal(home)
    before = look(home)
    start(host, home, "replay", "runs/a", "--steps=1:3", "--", sys.executable, "train.py", "runs/a").finish()
    assert look(home) == before


def test_the_users_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = True")
    check = 'assert os.environ["DIST_REPRO_VERIFY"] == "1" and sys.customized\n'
    script = edited(tmp_path, NUMPY_JOB, ("weights = np", check + "weights = np"))
    command = [*COMMAND, "verify", "--steps=4", "--kill-at=2", "--", sys.executable, script, tmp_path]
    Process(command, {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}).finish()
