"""Checks that reject a request before its body is read: access control and load limits."""

import asyncio
import base64
import secrets
from contextlib import suppress

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_PENDING_REQUESTS = 32
UPLOAD_TIMEOUT_SECONDS = 60


class AccessMiddleware:
    """Require `token`, if there is one, and reject POST requests from another site's page."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app, self.token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self.app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            if self.token and not secrets.compare_digest(_get_token(headers), self.token.encode()):
                detail = "Send the server's token as 'Authorization: Bearer TOKEN', or as the Basic password."
                handler = JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": 'Basic realm="mmfsod"'})
            elif scope["method"] == "POST" and _is_cross_origin(headers):
                handler = JSONResponse({"detail": "Requests from pages of another origin are rejected."}, 403)
        await handler(scope, receive, send)


class LoadLimitMiddleware:
    """Limit the number of POST requests in progress, and the time that each may take to send its body."""

    def __init__(self, app: ASGIApp) -> None:
        self.app, self.pending_count = app, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self.app(scope, receive, send)
        if self.pending_count >= MAX_PENDING_REQUESTS:
            detail = f"{MAX_PENDING_REQUESTS} requests are in progress. Retry later."
            return await JSONResponse({"detail": detail}, 503, {"Retry-After": "1"})(scope, receive, send)
        deadline: float | None = asyncio.get_running_loop().time() + UPLOAD_TIMEOUT_SECONDS

        async def receive_with_timeout() -> Message:
            nonlocal deadline
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                detail = f"The request body did not arrive within {UPLOAD_TIMEOUT_SECONDS} seconds."
                raise HTTPException(408, detail, {"Connection": "close"}) from None
            if not message.get("more_body"):
                deadline = None
            return message

        self.pending_count += 1
        try:
            return await self.app(scope, receive_with_timeout, send)
        finally:
            self.pending_count -= 1


def _get_token(headers: Headers) -> bytes:
    """Browsers and Label Studio can send only Basic credentials, whose user name is ignored."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.encode("latin-1") if scheme.lower() == "bearer" else b""


def _is_cross_origin(headers: Headers) -> bool:
    """Browsers send Sec-Fetch-Site only to localhost and over HTTPS. Other clients send neither header."""
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
