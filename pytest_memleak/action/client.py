"""Calls GitHub's REST API for one repository, with paging, retries and limits."""

import json
import re
import time
from collections.abc import Iterator
from email.message import Message
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from typing import TypeVar
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import msgspec

from ..support.debug import suppressed
from ..support.errors import MemleakError

T = TypeVar("T")
MAX_BYTES = 256 * 10**6
_SILENCE_SECONDS = 20.0
_TRANSFER_SECONDS = 120.0
_PAUSES = (1.0, 4.0)  # seconds before the second try and the third
_LONGEST_PAUSE = 60
_HEADERS = {
    "Accept": "application/vnd.github+json",
    "Content-Type": "application/json",
    "User-Agent": "pytest-memleak",
    "X-GitHub-Api-Version": "2022-11-28",
}


class ApiError(MemleakError):
    """A request failed. `denied` says that a permission of the token is the likely cause."""

    def __init__(self, reason: str, denied: bool = False) -> None:
        super().__init__(reason)
        self.denied = denied


class Client:
    def __init__(self, api_url: str, repository: str, token: str) -> None:
        self._api = api_url.rstrip("/") + "/"
        self._root = f"{self._api}repos/{repository}/"
        self._token = token

    def get(self, path: str, kind: type[T]) -> T:
        return _decode(self.download(path), kind)

    def download(self, path: str) -> bytes:
        return self._request("GET", self._root + path)[0]

    def send(self, method: str, path: str, content: dict[str, str]) -> None:
        self._request(method, self._root + path, json.dumps(content).encode())

    def pages(self, path: str, kind: type[T], most: int) -> Iterator[T]:
        """Yields the pages of a list, and raises ApiError if it goes on after `most` of them."""
        url = f"{self._root}{path}{'&' if '?' in path else '?'}per_page=100"
        for _ in range(most):
            body, headers = self._request("GET", url)
            yield _decode(body, kind)
            link = re.search(r'<([^>]+)>;\s*rel="next"', headers.get("Link", ""))
            if not link:
                return
            url = link[1]
            if not url.startswith(self._api):
                raise ApiError("the list's next page is on another host")
        raise ApiError(f"the list goes on after {most} pages")

    def _request(self, method: str, url: str, data: bytes | None = None) -> tuple[bytes, Message]:
        pauses = iter(_PAUSES)
        while True:
            request = Request(url, data, _HEADERS, method=method)
            # A download is redirected to a storage host, which must not get the token.
            request.add_unredirected_header("Authorization", f"Bearer {self._token}")
            # A POST that seems to have failed may have been carried out, so it is not repeated.
            pause = None if method == "POST" else next(pauses, None)
            try:
                with urlopen(request, timeout=_SILENCE_SECONDS) as response:
                    return _read(response), response.headers
            except HTTPError as error:
                with error:
                    failure = self._refusal(error)
                pause = None if pause is None else _pause_after(error, pause)
            except (OSError, HTTPException) as error:
                failure = ApiError(f"the connection failed: {getattr(error, 'reason', error)}")
            if pause is None:
                raise failure
            time.sleep(pause)

    def _refusal(self, error: HTTPError) -> ApiError:
        message = str(error.reason)
        with suppressed(OSError, HTTPException, ValueError, LookupError, TypeError):
            message = str(json.loads(error.read(10_000))["message"])
        if self._token:
            message = message.replace(self._token, "***")
        limited = error.headers.get("X-RateLimit-Remaining") == "0" or "rate limit" in message
        denied = error.code in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND) and not limited
        return ApiError(f"HTTP {error.code}: {message}", denied)


def _pause_after(error: HTTPError, usual: float) -> float | None:
    """Returns the seconds to wait before another try, or None if there is to be none."""
    asked = error.headers.get("Retry-After", "")
    if asked.isdecimal():
        return int(asked) if int(asked) <= _LONGEST_PAUSE else None
    return usual if error.code >= HTTPStatus.INTERNAL_SERVER_ERROR else None


def _read(response: HTTPResponse) -> bytes:
    body, deadline = bytearray(), time.monotonic() + _TRANSFER_SECONDS
    while piece := response.read1(2**20):
        body += piece
        if len(body) > MAX_BYTES:
            raise ApiError(f"the answer is over {MAX_BYTES // 10**6} MB")
        if time.monotonic() > deadline:
            raise ApiError(f"the answer took over {_TRANSFER_SECONDS:.0f} seconds")
    if response.length:
        raise ConnectionError("the answer is cut off")
    return bytes(body)


def _decode(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(f"the answer is not the documented one: {error}") from None
