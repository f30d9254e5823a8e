"""The one filter between the user's credentials and all that we write. It judges by the name and by the value.

There are two bars. A record, such as the config or a log, is only ever read by people, so `masked` hides whatever may
be a secret. State is restored, so `is_secret` asks for more before a value is left out of a checkpoint.

A text is a secret if its name says so, as `password` and `api_key` do; if it has a credential's form, such as a token
with a well-known prefix, a `Bearer` header, a webhook, or a URL with a password or a signature; if it is a long random
word; or if it holds a secret of the environment, the command line or the config.

In a record, a random word keeps a short digest, in case it is a hash whose change a resume should notice. In state, a
hexadecimal hash, a `pad_token` and a list of random ids are all saved.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

MASK = "<masked>"

#: Names, as lower-case words joined by "_". These hold a secret whatever the value looks like.
_SURE_NAME = re.compile(
    r"(^|_)(pass(word|wd|phrase)?|pwd|secrets?|credentials?|cookies?|auth|authorization|webhook(_url)?"
    r"|(api|access|auth|bearer|client|github|hf|hub|license|private|refresh|secret|session|wandb)_?(token|key)s?)$"
)
#: These may, and often do not, as in pad_token and cache_key.
_LIKELY_NAME = re.compile(r"(^|_)(tokens?|keys?|api|pat|sig|signature)$")
#: In a record, a name with one of the first words is masked for any value, and with one of the second for text.
_IN_RECORD = re.compile(r"pass(word|wd|phrase)|secret|credential|(^|_)(pwd|pass)$")
_IN_RECORD_IF_TEXT = re.compile(
    r"(^|_)((api|access|auth|hf)?(token|key|auth|authorization)s?|cookies?|sig|signature)(_|$)"
)

#: Credentials that have a form of their own. The last group that matches is the secret part.
_FORMS = re.compile(
    r"://([^/@\s:]*:[^/@\s]+|[^/@\s:]{16,})@"
    r"|(?i:\b(?:bearer|basic|token) +)((?=[\w.~+/=-]*[0-9=])[\w.~+/=-]{12,})"
    r"|(?i:[?&;][\w-]*(?:sig|signature|token|credential|key|password|secret)=)([^&\s\"']{8,})"
    r"|(?i:://(?:hooks\.[^/\s]+|[^\s]*/webhooks?)/)([^\s\"']{16,})"
    r"|\b((?:hf_|gh[opsu]_|github_pat_|glpat-|sk-|xox[a-z]-|AIza|wandb_v1_)(?=[\w-]*[A-Z0-9])[\w-]*[A-Za-z0-9]{16}[\w-]*)"
    r"|\b(A[KS]IA[A-Z0-9]{16})\b"
    r"|\b(eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|(-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*)"
)
_USER_IN_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)(["']?\s*[=:]\s*["']?)(?!<masked)([^&\s"',}]+)""")
_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_WORD = re.compile(rf"{_UUID}|(?<![\w+/])[A-Za-z0-9][A-Za-z0-9+/]{{39}}(?![\w+/])|[A-Za-z0-9]{{20,}}")
_HEX = re.compile(r"[0-9a-fA-F-]+")
#: No credential is longer. Longer text is only searched for those that we know.
_MAX_LENGTH = 8192

#: Secrets that a config or a command has shown.
_learned: set[str] = set()


class Withheld:
    """In decoded state, stands for a secret that the checkpoint does not hold."""

    def __repr__(self) -> str:
        return MASK


WITHHELD = Withheld()


@functools.lru_cache(1024)
def _words(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")


def _looks_random(word: str) -> bool:
    """Whether it is long hexadecimal, or has letters and digits in an order that no name has."""
    if _HEX.fullmatch(word):
        return len(word) >= 32 and not word.isdigit()
    if not re.search(r"[A-Za-z0-9]{16}", word):
        return False
    pieces = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+", word)
    letters = re.sub(r"[^a-z]", "", word.lower())
    can_be_read = len(re.findall("[aeiou]", letters)) >= 0.28 * len(letters) and len(re.findall("[jqxz]", letters)) < 2
    has_run = any(re.search("[^aeiouy0-9]{5}", piece.lower()) for piece in pieces)
    return len(word) < 3 * len(pieces) or has_run or not can_be_read


def _is_token(text: str) -> bool:
    """One random word. Padded base64, in which generators and users pack bytes, is not."""
    return bool(re.fullmatch(r"[\w.-]{16,200}", text)) and _looks_random(text)


def _is_path(text: str) -> bool:
    return text.startswith(("/", "./", "~/")) and os.path.exists(os.path.expanduser(text))


def _by_itself(name: str, text: str) -> bool:
    if len(text) < 4 or len(text) > _MAX_LENGTH:
        return False
    words = _words(name)
    if _SURE_NAME.search(words):  # but the `secret` of a guessing game is a word, and so is a stage's `first_pass`
        return not _is_path(text) and not (words.endswith(("secret", "_pass")) and re.fullmatch("[a-z]{1,12}", text))
    if _LIKELY_NAME.search(words) and _is_token(text):
        return not (_HEX.fullmatch(text) and words.endswith(("cache_key", "signature")))
    is_prose = text.count(" ") > 3 and not text.startswith("-----")
    return len(text) >= 12 and not is_prose and bool(_FORMS.search(text))


def _named_arguments(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    for before, word in zip(arguments, arguments[1:]):
        option, equals, value = word.partition("=")
        yield (
            (option, value) if equals and re.fullmatch(r"[\w.+-]+", option) else (before * before.startswith("-"), word)
        )


@functools.lru_cache(1)
def _of_launch(variables: tuple[tuple[str, str], ...], arguments: tuple[str, ...]) -> frozenset[str]:
    given = [(name, value) for name, value in variables if name not in ("PWD", "OLDPWD")]
    found = {value for name, value in [*given, *_named_arguments(arguments[:1000])] if _by_itself(name, value)}
    # Launchers put ids of their own into the environment, as UUIDs.
    return frozenset(found | {value for _, value in given if _is_token(value) and not re.fullmatch(_UUID, value)})


def known() -> frozenset[str]:
    """The secrets that the environment, the command line and any config have shown."""
    return _of_launch(tuple(os.environ.items()), tuple(sys.argv)) | _learned


def learn(name: str, value: object) -> None:
    """Remember a setting if it is a secret, so that it is recognised under any other name too."""
    if isinstance(value, str) and _by_itself(name, value):
        _learned.add(value)


def learn_command(arguments: Sequence[str]) -> None:
    for name, value in _named_arguments(arguments):
        learn(name, value)


def name_inside(outer: str, key: object) -> str:
    """The name that a mapping's value goes by. All that is in `credentials` or `cookies` is a secret."""
    return outer if outer.lower().endswith(("credentials", "secrets", "cookies")) else key if type(key) is str else ""


def is_secret(name: str, text: str, known_secrets: frozenset[str], *, listed: bool = False) -> bool:
    """Whether a value must stay out of a checkpoint. One that is `listed` among others may well be a random id."""
    if any(secret in text if len(secret) >= 12 else secret == text and not text.isalpha() for secret in known_secrets):
        return True
    if not listed and len(text) >= 24 and text.isalnum() and _is_token(text) and not _HEX.fullmatch(text):
        return True
    return _by_itself(name, text)


def masks_by_name(name: str, value: object) -> bool:
    """Whether a record hides all of a value with this name. `key_size=64` is no secret."""
    words = _words(name)
    if words.endswith(("_error", "_exception", "_warning")):  # as in a traceback's "KeyError: 'loss'"
        return False
    is_text = isinstance(value, str) and not re.fullmatch(r"[-+.e0-9]{1,12}", value)
    return bool(
        _IN_RECORD.search(words) or (is_text and (_IN_RECORD_IF_TEXT.search(words) or _SURE_NAME.search(words)))
    )


def _mask_form(match: re.Match[str]) -> str:
    start, end = (place - match.start() for place in match.span(match.lastindex or 0))
    return match[0][:start] + MASK + match[0][end:]


def _mask_word(match: re.Match[str]) -> str:
    """It may be a hash or an id, so a digest keeps it comparable. It is too long to be guessed from that."""
    word = match[0]
    return f"<masked {hashlib.sha256(word.encode()).hexdigest()[:8]}>" if _looks_random(word) else word


def masked(text: str) -> str:
    """The text without anything that may be a secret. Masking it again changes nothing."""
    for secret in sorted(known(), key=len, reverse=True):
        if len(secret) >= 6:
            text = text.replace(secret, MASK)
    text = _USER_IN_URL.sub(MASK, _FORMS.sub(_mask_form, text))
    text = _ASSIGNMENT.sub(lambda m: m[1] + m[2] + MASK if masks_by_name(m[1], m[3]) else m[0], text)
    return _WORD.sub(_mask_word, text)


def holds_withheld(value: object) -> bool:
    if isinstance(value, (dict, list, tuple, deque, set, frozenset)):
        return any(map(holds_withheld, value.values() if isinstance(value, dict) else value))
    return value is WITHHELD


def filled_in(saved: Any, present: object) -> Any:
    """Decoded state in which each withheld secret is this launch's own: the value at its place in `present`."""
    if saved is WITHHELD:
        return present if isinstance(present, (str, bytes)) else None
    if not holds_withheld(saved):
        return saved
    if isinstance(saved, dict):
        own = present if isinstance(present, dict) else {}
        saved.update({key: filled_in(item, own.get(key)) for key, item in saved.items()})
        return saved
    if isinstance(saved, (set, frozenset)):  # its items have no places
        return type(saved)(present if type(present) is type(saved) else saved - {WITHHELD})
    own = dict(enumerate(present)) if isinstance(present, (list, tuple, deque)) else {}
    items = [filled_in(item, own.get(index)) for index, item in enumerate(saved)]
    return deque(items, saved.maxlen) if isinstance(saved, deque) else type(saved)(items)
