"""A connection's secret: how it is sent, and how it is kept out of everything else."""

from __future__ import annotations

import base64
import hmac
import re
from urllib.parse import parse_qsl, quote, urlsplit

from msgspec import Struct, field
from msgspec.structs import replace

from eachturn._effects.http.answers import HttpAnswer
from eachturn._effects.secrets import forget_secrets, read_secret
from eachturn._model.app import Http, Webhooks, resolve
from eachturn._store.runtime import Runtime
from eachturn.errors import SetupError

_CODE = "HTTP_BAD_SECRET"
_HIDDEN = "[secret]"
# Blanking anything shorter would garble ordinary answers.
_SHORTEST = 8


class Credentials(Struct, frozen=True):
    """`url` is set if the secret is the URL. `texts` are the forms in which an answer could quote the secret."""

    url: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    texts: tuple[str, ...] = ()

    def hidden_from(self, answer: HttpAnswer) -> HttpAnswer:
        headers = {name: value for name, value in answer.headers.items() if name.lower() != "set-cookie"}
        body = answer.body
        for text in sorted((text for text in self.texts if len(text) >= _SHORTEST), key=len, reverse=True):
            for form in (text, text.replace("/", "\\/"), quote(text, safe="")):
                headers = {name: value.replace(form, _HIDDEN) for name, value in headers.items()}
                body = body and body.replace(form.encode(), _HIDDEN.encode())
        return replace(answer, headers=headers, body=body)


def secret_of(runtime: Runtime, name: str, connection: Http | Webhooks) -> str | None:
    if connection.secret_id is None:
        return None
    secret_id = resolve(connection.secret_id)
    if "://" in secret_id or secret_id.startswith("whsec_"):
        raise SetupError(f"The secret_id of {name!r} is the secret itself. Put it in Secrets Manager, and name that.")
    return read_secret(runtime, secret_id, code=_CODE).strip()


def credentials(runtime: Runtime, name: str, connection: Http) -> Credentials:
    if (secret := secret_of(runtime, name, connection)) is None:
        return Credentials()
    if secret.startswith("{") or not re.fullmatch(r"[ -~]+", secret):
        raise bad_secret(runtime, name, "is JSON, or not one line of ASCII. Store the value alone, as plain text")
    if connection.base_url is None:
        if not re.fullmatch(r"https?://[^\s/]+\S*", secret):
            raise bad_secret(runtime, name, "is not a URL. Store the whole URL, or give the connection a base_url")
        return Credentials(secret, texts=secrets_in(secret))
    match connection.secret_as.lower():
        case "bearer":
            return Credentials(headers={"Authorization": f"Bearer {secret}"}, texts=(secret,))
        case "basic":
            if ":" not in secret:
                raise bad_secret(runtime, name, "has no colon. Store it as user:password")
            encoded, (user, _, password) = base64.b64encode(secret.encode()).decode(), secret.partition(":")
            return Credentials(headers={"Authorization": f"Basic {encoded}"}, texts=(encoded, password or user))
    return Credentials(headers={connection.secret_as: secret}, texts=(secret,))


def secrets_in(url: str) -> tuple[str, ...]:
    """The parts of a secret URL that could be its token. A plain word in its path is not one."""
    parts = urlsplit(url)
    pieces = [*parts.path.split("/"), *(value for _, value in parse_qsl(parts.query))]
    return url, parts.path, parts.query, *(piece for piece in pieces if not re.fullmatch(r"[a-z_-]{1,15}", piece))


def bad_secret(runtime: Runtime, name: str, fault: str) -> SetupError:
    forget_secrets(runtime)
    return SetupError(f"The secret of the connection {name!r} {fault}.", code=_CODE)


def signing_keys(secret: object) -> list[bytes]:
    """Returns the keys in a webhook secret, or none if it is malformed. It holds two while one replaces the other."""
    try:
        parts = [part.removeprefix("whsec_") for part in secret.split()] if isinstance(secret, str) else []
        keys = [base64.b64decode(part + "=" * (-len(part) % 4), validate=True) for part in parts]
    except ValueError:
        return []
    return keys if all(keys) else []


def signature_headers(keys: list[bytes], message_id: str, sent_at: int, body: bytes) -> dict[str, str]:
    """The headers of the Standard Webhooks specification."""
    signed = f"{message_id}.{sent_at}.".encode() + body
    signatures = (f"v1,{base64.b64encode(hmac.digest(key, signed, 'sha256')).decode()}" for key in keys)
    return {"webhook-id": message_id, "webhook-timestamp": str(sent_at), "webhook-signature": " ".join(signatures)}
