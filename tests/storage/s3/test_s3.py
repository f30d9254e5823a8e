"""Runs in an object store."""

import itertools
import threading
from pathlib import Path

import fsspec
import pytest
import s3fs
from fsspec.implementations.memory import MemoryFileSystem

import dist_repro
from dist_repro import ReproError, ReproWarning
from dist_repro.checkpoint import blobs
from dist_repro.storage import locks, remote
from tests.harness.cli import diff, here
from tests.harness.numpy_job import finish, new_run, train
from tests.harness.pool import Pool
from tests.harness.processes import forking, python, torchrun
from tests.harness.torch_ranks import join_group
from tests.torch.sharded import Sharded, loaded


def listing(server, url):
    return sorted({path.split("/checkpoints/")[1].split("/")[0] for path in server.files.find(f"{url}/checkpoints")})


def test_a_run_resumes_prunes_and_compares(server, url, tmp_path):
    straight = finish(tmp_path, 9)[1]
    assert dist_repro.stored_seed(url) is None
    finish(url, 7, save_every=2, keep=2, background=True)
    assert finish(url, 9, save_every=3, keep=2) == (6, straight)
    assert listing(server, url) == ["step-000000000006", "step-000000000009"]
    assert dist_repro.load(f"{url}/checkpoints/step-000000000009")["weights"].tobytes() == straight
    assert [diff(url, tmp_path)[name] for name in ("verdict", "steps")] == ["identical", 9]
    assert here("inspect", url).exit_code == 0


def test_the_exit_finishes_the_save_the_trace_and_the_lease(server, url, tmp_path):
    code = """
        import sys
        from tests.harness.numpy_job import new_run, train
        run, state = new_run(sys.argv[1], save_every=4, background=True)
        train(run, state, 5)
    """
    by_name = server.variables["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost")  # resolving it takes a thread pool
    python(code, url, env={"AWS_ENDPOINT_URL": by_name, "no_proxy": "localhost", "NO_PROXY": "localhost"}).finish()
    finish(tmp_path, 5)
    assert (listing(server, url), diff(url, tmp_path)["steps"]) == (["step-000000000004"], 5)
    assert not server.files.exists(f"{url}/lock")


@pytest.mark.parametrize("stem", ["manifest", "tensors"])
def test_damage_is_named_and_set_aside(server, url, stem):
    finish(url, 4, save_every=2)
    (victim,) = server.files.glob(f"{url}/checkpoints/step-*4/{stem}*")
    server.files.rm_file(victim) if stem == "manifest" else server.files.pipe(
        victim, server.files.cat(victim)[:-1] + b"x"
    )
    with pytest.warns(ReproWarning, match=stem):
        assert new_run(url)[0].resume() == 2
    assert listing(server, url) == ["damaged-step-000000000004-1", "step-000000000002"]


def test_a_crash_at_any_request_loses_nothing(server, url, tmp_path):
    straight, starts = finish(tmp_path, 3)[1], []
    for nth in itertools.count():
        run, state = new_run(f"{url}/{nth}", save_every=1, keep=1, trace=False)
        train(run, state, 1)
        count = itertools.count()

        def fragile(request, count=count, nth=nth):
            def attempt(folder, file, *rest):
                if file != locks.NAME and next(count) >= nth:
                    raise KeyboardInterrupt
                request(folder, file, *rest)

            return attempt

        with pytest.MonkeyPatch.context() as patch:
            for name in ("write", "remove"):
                patch.setattr(remote.RemoteFolder, name, fragile(getattr(remote.RemoteFolder, name)))
            try:
                train(run, state, 2)
                break
            except KeyboardInterrupt:
                pass
        start, weights = finish(run.path, 3, save_every=1, keep=1, trace=False)
        assert (weights, listing(server, run.path)) == (straight, ["step-000000000003"])
        starts.append(start)
    assert starts == [1] * 4 + [2] * 6


def test_a_save_outlasts_a_server_that_is_stopped_in_its_middle(server, url, monkeypatch):
    run, state = new_run(url, size=1 << 24, save_every=1, trace=False)  # uploaded in several parts
    first = train(run, state, 1)
    serialize, restarts = blobs.serialize, []

    def interrupted(held):
        for index, piece in enumerate(serialize(held)):
            if index == 80 and not restarts:
                server.stop()
                restarts.append(threading.Timer(10, server.start))
                restarts[0].start()
            yield piece

    monkeypatch.setattr(blobs, "serialize", interrupted)
    second = train(run, state, 2)
    restarts[0].join()
    assert [dist_repro.load(url, step=step)["weights"].tobytes() for step in (1, 2)] == [first, second]


def test_a_live_job_is_refused_and_a_dead_ones_lease_runs_out(url, monkeypatch):
    code = """
        import sys, time
        from dist_repro.storage import locks
        from tests.harness.numpy_job import new_run
        locks.HEARTBEAT = 0.1
        run, _ = new_run(sys.argv[1])
        print("holding")
        time.sleep(999)
    """
    monkeypatch.setattr(locks, "HEARTBEAT", 1.0)
    holder = python(code, url)
    try:
        holder.wait_for("holding")
        with pytest.raises(ReproError, match=f"another live job .process {holder.popen.pid}"):
            new_run(url)
    finally:
        holder.kill()
    assert new_run(url)[0].save() == f"{url}/checkpoints/step-000000000000"


def test_extra_checkpoints_are_kept_promoted_and_pruned(server, url):
    run, state = new_run(url, keep=1)
    for step in 1, 2:
        train(run, state, step)
        state["weights"] *= 0.5
        assert run.save() == f"{url}/checkpoints/extra-step-{step:012d}-1"
    weights = train(run, state, 3)
    assert listing(server, url) == ["extra-step-000000000002-1", "step-000000000002"]
    assert finish(url, 3) == (2, weights)


def test_a_job_that_lost_its_lease_cannot_save(server, url):
    run, _ = new_run(url)
    server.files.pipe(f"{url}/lock", b"a newcomer\n1")
    with pytest.raises(ReproError, match="a newcomer"):
        run.save()
    server.files.rm_file(f"{url}/lock")  # the newcomer has ended
    with pytest.raises(ReproError, match="saves there no more"):
        run.save()


def test_of_two_jobs_that_start_together_one_is_refused(server, url, monkeypatch):
    create = remote.RemoteFolder.create

    def overtaken(folder, name, data):
        server.files.pipe(f"{url}/lock", b"the other job\n1")
        create(folder, name, data)

    monkeypatch.setattr(remote.RemoteFolder, "create", overtaken)
    with pytest.raises(ReproError, match="the other job"):
        new_run(url)


@pytest.fixture
def requests(monkeypatch):
    """Each call to the store: its name and its arguments."""
    made, call = [], s3fs.S3FileSystem._call_s3

    async def record(self, method, *args, **options):
        if not options.get("Key", "").endswith("/lock"):
            made.append((method, options))
        return await call(self, method, *args, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", record)
    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", fsspec.asyn.sync_wrapper(record))  # an open file uses this one
    return made


def test_parts_are_equal_and_few_enough(url, requests, monkeypatch):
    monkeypatch.setattr(remote, "PART", 5 << 20)
    monkeypatch.setattr(remote, "_MAX_PARTS", 3)
    weights = finish(url, 1, size=2_500_001, save_every=1, trace=False)[1]
    *parts, last = [len(options["Body"]) for method, options in requests if method == "upload_part"]
    assert len(set(parts)) == 1 and len(parts) <= 3 and last <= parts[0] > 5 << 20
    assert dist_repro.load(url)["weights"].tobytes() == weights


def test_an_upload_that_the_store_has_forgotten_is_made_again(url, monkeypatch):
    commit, lost = s3fs.S3File.commit, []

    def forgetful(file):
        if "tensors" in file.path and not lost:
            lost.append(file.path)
            raise FileNotFoundError("The specified upload does not exist")
        commit(file)

    monkeypatch.setattr(s3fs.S3File, "commit", forgetful)
    assert finish(url, 1, save_every=1)[1] == dist_repro.load(url)["weights"].tobytes() and lost


@pytest.mark.parametrize("options", [{"keep": None}, {"keep": 1}])
def test_a_saves_requests_do_not_grow_with_the_checkpoints(url, requests, monkeypatch, options):
    names = remote.RemoteFolder.names
    monkeypatch.setattr(remote.RemoteFolder, "names", lambda folder: requests.append("list") or names(folder))
    (run, state), counts = new_run(url, trace=False, **options), []
    for step in range(1, 8):
        train(run, state, step)
        requests.clear()
        run.save(tag="kept")
        counts.append(len(requests))
    assert counts[2] == counts[-1]


def test_a_url_keeps_its_account(monkeypatch):
    class Account(MemoryFileSystem):
        protocol = "account"

        @staticmethod
        def _get_kwargs_from_urls(url):
            return {"account": url.split("@")[1].partition("/")[0]}

    fsspec.register_implementation("account", Account, clobber=True)
    assert remote.RemoteFolder("account://container@mine/run")._system.storage_options["account"] == "mine"


def test_bad_urls_are_refused_at_the_start(server, monkeypatch):
    with pytest.raises(ReproError, match="lost a slash"):
        new_run(Path("s3://runs/a"))
    with pytest.raises(ReproError, match="Cannot use"):
        new_run("nonsense://runs/a")
    with pytest.raises(ReproError, match="Invalid bucket name"):
        new_run("s3://no spaces/a")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(ReproError, match="Cannot write in the run directory"):
        new_run("s3://runs/a")


def test_three_ranks_write_their_own_shards(url, tmp_path):
    def launch():
        straight = Sharded(tmp_path).train(9)
        Sharded(url, save_every=3, background=True).train(8)
        job = Sharded(url)
        return job.run.resume(), job.train(9) == straight, job.run.save() and loaded(url) == straight

    three = Pool(lambda: torchrun(3), 3, join_group, forking())
    assert three.run(launch) == [(6, True, True)] * 3
    three.close()
