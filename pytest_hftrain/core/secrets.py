"""Keeps tokens and keys out of everything that is printed or written."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping

_MASK, _SHORTEST = "***", 8
_SECRET_NAME = re.compile(
    r"(^|[_.-])(token|secret|password|passwd|(?<=_)pwd|credentials?|auth|apikey|key)($|_value$)",
    re.I,
)
_SPECIAL_TOKEN = re.compile(
    r"(bos|eos|pad|unk|sep|cls|mask|image|special|start|end|stop)_token$", re.I
)
_KNOWN_SHAPES = re.compile(
    r"""\b(hf_[A-Za-z0-9]{20,}|api_org_\w{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}
    |glpat-[\w-]{20,}|xox[abprs]-[\w-]{10,}|(AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{35}|wandb_v1_\w{20,}
    |eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]{10,})""",
    re.X,
)
# The same as a tokenizer gives them back: in lower case, and with spaces around punctuation.
_DECODED_SHAPES = re.compile(
    r"""\b(
    (hf|api\ _\ org|gh[pousr]|github\ _\ pat|wandb\ _\ v1)\ _
    |(sk(\ -\ [a-z\d]{2,8})*|glpat|xox[abprs])\ -
    )\ (?=[a-z\d\ _-]{20})[a-z\d]{10,}(\ [_-]\ [a-z\d]+)*
    |\b(akia|asia)(?=[a-z]*\d)[a-z\d]{16}\b|\baiza[a-z\d]{10,}(\ [_-]\ [a-z\d]+)*""",
    re.X | re.I,
)
_IN_A_HEADER_OR_ADDRESS = re.compile(
    r"""(\bBearer\ +|://[^/\s:@]+:(?=[^/\s@]+@)
    |[?&](?:token|key|sig|signature|x-amz-signature|x-amz-credential)=)[^\s"'&@,)]{4,}""",
    re.X | re.I,
)
_NAMED_VALUE = re.compile(
    r"""(?<![\w.-])(?P<name>--[\w.-]+(?=\ )|[\w.-]+(?=["']?\ ?[=:]))(["']?\ ?[=:]?\ *["']?)
    (?=(?P<value>[\w+/][\w+/=.~-]{7,}))""",
    re.X,
)


@functools.lru_cache(maxsize=1024)
def names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _SPECIAL_TOKEN.search(name)


@functools.lru_cache(maxsize=64)
def _however_decoded(secret: str) -> re.Pattern[str]:
    """Return a pattern for a secret in any case, and with spaces between its tokens."""
    return re.compile("(?: (?:##)?)?".join(map(re.escape, secret.replace(" ", ""))), re.I)


def redacted(text: str, environment: Mapping[str, str] | None = None) -> str:
    """Mask what looks like a credential, and the values of variables that are named like one."""
    if len(text) < _SHORTEST:
        return text
    named = [(name, os.environ[name]) for name in os.environ if names_a_secret(name)]
    for name, value in (*named, *(environment or {}).items()):
        if len(value) >= _SHORTEST and names_a_secret(name):
            text = _however_decoded(value).sub(_MASK, text)
    for match in list(_NAMED_VALUE.finditer(text)):
        # After `key:` or `token=` in running text or code, a plain word is only a word.
        is_word = not match["name"].startswith("--") and not re.search(r"\d", match["value"])
        if names_a_secret(match["name"]) and not is_word:
            text = text.replace(match["value"], _MASK)
    text = _DECODED_SHAPES.sub(_MASK, text)
    return _IN_A_HEADER_OR_ADDRESS.sub(rf"\1{_MASK}", _KNOWN_SHAPES.sub(_MASK, text))


def given_in(target: str) -> dict[str, str]:
    """Return the variables and options of a command line, for `redacted` to pick from."""
    pairs = re.findall(
        r"""(?:-*([\w.-]+)=|--([\w.-]+) +)("[^"]*"|'[^']*'|[^\s;&-][^\s;&]*)""", target
    )
    return {assigned or option: value.strip("'\"") for assigned, option, value in pairs}
