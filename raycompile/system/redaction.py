"""Keeps the passwords and tokens in a URL out of everything that is printed."""

import re
from collections.abc import Iterator
from urllib.parse import quote, unquote, unquote_plus

_HIDDEN = "***"

# Up to the last "@", since people paste passwords without escaping them. "::" joins the URLs of a chain.
_PASSWORD = re.compile(r"://[^/:]*:((?:(?!::\w+://).)+)@", re.DOTALL)
_TOKEN_AS_USER = re.compile(r"https?://([^/:@]+):?@", re.IGNORECASE)
_SECRET_PARAMETER = re.compile(
    r"[?&;#][\w.-]*(?:pass|pwd|secret|token|key|sig|credential|auth|sas|jwt|code)[\w.-]*=([^&;]+)",
    re.IGNORECASE,
)
_SECRETS = _PASSWORD, _TOKEN_AS_USER, _SECRET_PARAMETER


def printable(text: str) -> str:
    """A name from the user's code or another machine, without what a terminal would act on."""
    return "".join(it if it.isprintable() else "?" for it in text)


def redact(url: str) -> str:
    """``url`` as it may be shown."""
    for pattern in _SECRETS if "://" in url else ():
        url = pattern.sub(_hide_group, url)
    return url


def redact_message(message: str, url: str) -> str:
    """``message`` without the secrets of ``url``, which a library may have decoded, escaped or cut up."""
    message = message.replace(url, redact(url))
    for secret in sorted(set(_spellings(url)) - {""}, key=len, reverse=True):
        # A short secret is hidden only as a whole word, so that the message stays readable.
        edge = "" if len(secret) > 5 else r"(?:(?<![^\W_])|(?![^\W_]))"
        message = re.sub(f"{edge}{re.escape(secret)}{edge}", _HIDDEN, message, flags=re.IGNORECASE)
    return message


def _hide_group(match: re.Match[str]) -> str:
    return match.string[match.start() : match.start(1)] + _HIDDEN + match.string[match.end(1) : match.end()]


def _spellings(url: str) -> Iterator[str]:
    for secret in (secret for pattern in _SECRETS for secret in pattern.findall(url)):
        for part in (secret, *re.split(r"[/?#@:\[\]]", secret)):
            for plain in (part, unquote(part), unquote_plus(part)):
                yield from (plain, quote(plain), quote(plain, safe=""), repr(plain)[1:-1])
