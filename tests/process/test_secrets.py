"""No credential reaches a file that we write, and everything else still does."""

import random
import string
import sys
from collections import deque

import numpy as np
import pytest

import dist_repro
from dist_repro import Run
from dist_repro.process import secrets
from tests.harness import files
from tests.harness.cli import NUMPY_JOB, cli, edited, here
from tests.harness.numpy_job import finish


def made_up(seed, length=32, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(seed).choices(alphabet, k=length))


HEX = "0123456789abcdef"
#: A name, and a pattern with the secret in it.
CREDENTIALS = [
    ("password", "{}", "hunter-2"),
    ("wandb_api", "{}", made_up(1, 40, HEX)),
    ("hub", "hf_{}", made_up(2, 34, string.ascii_letters)),
    ("notify", "https://hooks.invalid/services/T01/B02/{}", made_up(3, 24)),
    ("url", "https://store.invalid/a.tar?sv=2024&sig={}", made_up(4, 12) + "%2B"),
    ("database", "postgres://me:{}@db.invalid/runs", "open-sesame"),
    ("headers", "Authorization: Bearer {}", made_up(5, 18) + "1"),
    ("cookie", "session={}", made_up(6, 12)),
    ("handle", "{}", made_up(7)),
    ("aws_secret_access_key", "{}", made_up(8, 19) + "/" + made_up(9, 20)),
]
PLAIN = {
    "schedule": "cosine_with_restarts",
    "model": "meta-llama/Llama-3.1-8B-Instruct",
    "architecture": "Wav2Vec2ForSequenceClassification",
    "weights_file": "checkpoints/resnet50_2024-05-01T12-00-00/epoch=12-step=3400.ckpt",
    "data": "https://data.invalid/imagenet/train-{000000..001281}.tar?format=webdataset",
    "prompt": "Give a basic explanation of what a token is",
    "stage": "first_pass",
}
#: A record may hide these. A checkpoint must hold them.
DATA = {
    "pad_token": "<pad>",
    "sort_key": "layer_12",
    "cache_key": made_up(10, 32, HEX),
    "rolling_hash": made_up(11, 64, HEX),
    "seen": [made_up(n, 28) for n in range(3)],
    "current_pass": "second",
    "secret": "apple",
    "pat": "a*b+c?",
}


def written(folder):
    return b"".join(files.contents(folder).values())


@pytest.fixture(autouse=True)
def nothing_learned(monkeypatch):
    monkeypatch.setattr(secrets, "_learned", set())


@pytest.mark.parametrize(("name", "pattern", "secret"), CREDENTIALS)
@pytest.mark.parametrize("way", ["config", "command", "attribute", "dict", "log"])
def test_a_credential_is_in_no_file(tmp_path, monkeypatch, name, pattern, secret, way):
    value, holder, counters = pattern.format(secret), Client(), {}
    if way == "command":
        monkeypatch.setattr(sys, "argv", ["train.py", f"--{name}", value, f"other.{name}={value}"])
    dist_repro.init(1)
    config = {"nested": {name: value}} if way == "config" else None
    with Run(tmp_path, {"holder": holder, "counters": counters}, config=config) as run:
        for _ in run.steps(1):
            if way == "log":
                run.log(**{name: value})
            {"attribute": vars(holder), "dict": counters}.get(way, {})[name] = value
    assert files.saved_steps(tmp_path) == [1] and secret.encode() not in written(tmp_path)


class Client:
    """It signs in when it is first used."""

    def __init__(self):
        self.options, self.signed_in, self.expires_at, self.calls, self.hard = None, False, 0.0, 0, False

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        assert state == {}

    def fetch(self, launchs_own):
        if not self.signed_in:
            self.options, self.signed_in, self.expires_at = {"as": launchs_own}, True, 1e12
        self.calls, self.hard = self.calls + 1, True
        return self.options["as"]


def test_a_resumed_job_uses_its_own_credentials_and_keeps_the_rest(tmp_path, monkeypatch):
    def launch(secret, total):
        monkeypatch.setenv("STORE_PASSWORD", secret)
        dist_repro.init(1)
        client, settings = Client(), {"login": secret, "steps": 0, "pool": deque([secret], 3), "all": {secret}}
        with Run(tmp_path, {"client": client, "settings": settings}) as run:
            run.resume()
            assert client.hard == (run.steps_done > 0)
            for _ in run.steps(total):
                assert (
                    client.fetch(secret) == settings["login"] == settings["pool"][0] == min(settings["all"]) == secret
                )
                settings["steps"] += 1
        return client.calls, settings["steps"]

    assert [launch("first-secret", 2), launch("second-secret", 5)] == [(2, 2), (5, 5)]
    assert b"-secret" not in written(tmp_path)
    assert dist_repro.load(tmp_path)["settings"].items() >= {"login": "<masked>", "steps": 5}.items()


def test_a_random_word_from_the_environment_is_one_under_any_name(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKER", secret := made_up(12, 40, HEX))
    dist_repro.init(1)
    Run(tmp_path, {"values": {"seen": [f"as {secret}"]}}).save()
    assert secret.encode() not in written(tmp_path)


def test_ordinary_values_are_recorded_and_restored(tmp_path):
    def launch():
        dist_repro.init(1)
        state = {"values": {}, "philox": np.random.Generator(np.random.Philox(3))}
        return Run(tmp_path, state, config=PLAIN), state["values"]

    run, values = launch()
    vocabulary = {"password": "NOUN", **{f"word{n}": "NOUN" for n in range(1000)}}
    values.update(PLAIN, **DATA, vocabulary=vocabulary, rng=dist_repro.get_rng_state())
    run.save()
    run, restored = launch()
    run.resume()
    assert restored == values and all(secrets.masked(text) == text for text in PLAIN.values())


def test_a_masked_hash_is_still_compared_and_a_new_token_is_no_change(tmp_path):
    def launch(revision, token):
        finish(tmp_path, 2, save_every=2, config={"revision": made_up(revision, 40, HEX), "token": made_up(token)})

    launch(1, 1)
    launch(1, 2)
    with pytest.raises(dist_repro.ReproError, match="config revision was"):
        launch(2, 2)


def test_what_an_earlier_release_let_through_is_neither_shown_nor_a_change(tmp_path, monkeypatch):
    config = {"handle": made_up(7)}
    with monkeypatch.context() as patch:
        patch.setattr(secrets, "masked", str)
        finish(tmp_path, 2, save_every=2, config=config)
    assert made_up(7).encode() in written(tmp_path) and made_up(7) not in here("inspect", "--json", tmp_path).output
    assert finish(tmp_path, 2, config=config)[0] == 2


def test_nearly_every_random_word_is_masked():
    for length, alphabet in (24, string.ascii_letters + string.digits), (32, string.ascii_lowercase + "234567"):
        words = [made_up(seed, length, alphabet) for seed in range(2000)]
        assert sum(word in secrets.masked(f"--flag {word}") for word in words) <= 10


@pytest.mark.parametrize("crashes", [False, True])
def test_verify_keeps_and_reports_none(tmp_path, crashes):
    given = {"environment": "correct-horse", "command": "battery-staple", "file": "hf_" + made_up(2, 34)}
    (tmp_path / ".env").write_text(given["file"])
    uses = f"first, second, third = os.environ['DB_PASSWORD'], sys.argv[3], open({str(tmp_path / '.env')!r}).read()\n"
    uses += "print(first, second, third); open('copy', 'w').write(first)\n" + "raise KeyError(first)\n" * crashes
    script = edited(tmp_path, NUMPY_JOB, ("weights = np", uses + "weights = np"))
    command = [sys.executable, script, tmp_path / "run", "--password", given["command"]]
    options = ["--steps=4", "--kill-at=2", "--scratch", tmp_path / "scratch"]
    done = cli("verify", *options, "--", *command, env={"DB_PASSWORD": given["environment"]})
    assert done.returncode == 2 * crashes and ("KeyError" in done.stdout) == crashes, done
    kept = written(tmp_path / "scratch").decode(errors="replace") + done.stdout + done.stderr
    assert "<masked>" in kept and not [secret for secret in given.values() if secret in kept]
    assert [folder.stat().st_mode & 0o777 for folder in (tmp_path / "scratch").iterdir()] == [0o700]


def test_a_number_or_an_array_comes_back_under_a_secrets_name(tmp_path):
    def train(path, total):
        dist_repro.init(1)
        cookies, password = 0, np.zeros(2, np.uint8)
        with dist_repro.Run(path, {}, trace=False) as run:
            run.resume()
            for _ in run.steps(total):
                cookies += 1
                password += 2
        return cookies, password.tolist()

    assert [train(tmp_path, 2), train(tmp_path, 5)] == [(2, [4, 4]), (5, [10, 10])]
