"""Downloads of task images from one Label Studio instance, and from no other address."""

from contextlib import aclosing

import httpx2

from mmfsod.errors import UserError

MAX_IMAGE_BYTES = 256 * 2**20
MAX_REDIRECTS = 5
TIMEOUT_SECONDS = 30


class LabelStudioClient:
    """An authenticated client that sends requests only to the scheme, host and port of `url`.

    Args:
        url: The address at which Label Studio opens in a browser.
        api_key: A personal access token or a legacy token.
    """

    def __init__(self, url: str, api_key: str) -> None:
        self.base_url = _parse_base_url(url)
        self.api_key = api_key
        # A personal access token is a JWT, which is exchanged for an access token that lasts five minutes.
        self.is_refresh_token = api_key.count(".") == 2
        self.authorization = None if self.is_refresh_token else f"Token {api_key}"
        self.http = httpx2.AsyncClient(
            timeout=TIMEOUT_SECONDS,
            max_redirects=MAX_REDIRECTS,
            trust_env=False,  # A proxy is another address.
            event_hooks={"request": [self._validate_request]},  # Also called for each redirect.
        )

    async def fetch_image(self, location: str) -> bytes:
        """Download an image.

        Args:
            location: The value in a task's data, such as `/data/upload/1/a.jpg` or a full URL.

        Returns:
            The content of the file.
        """
        try:
            # Label Studio writes these paths without the prefix that it may be mounted at.
            url = self.base_url.join(location[1:] if location.startswith("/data/") else location)
            self._validate_url(url)
            if (content := await self._download(url)) is not None:
                return content
            if self.is_refresh_token:
                await self._refresh_access_token()
                if (content := await self._download(url)) is not None:
                    return content
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            raise UserError(f"The download from {self.base_url} failed: {error!r}") from error
        raise UserError(
            f"{self.base_url} rejects LABEL_STUDIO_API_KEY. Create a personal access token under "
            "Account & Settings; a legacy token works only if the organization enables it."
        )

    def _validate_url(self, url: httpx2.URL) -> None:
        base_url = self.base_url
        if (url.scheme, url.netloc) != (base_url.scheme, base_url.netloc) or url.userinfo:
            raise UserError(
                f"The image is not served by {base_url}, the address of --label-studio. Upload it to "
                "Label Studio, or add its directory as Local Files storage."
            )

    async def _validate_request(self, request: httpx2.Request) -> None:
        self._validate_url(request.url)

    async def _refresh_access_token(self) -> None:
        response = await self.http.post(
            self.base_url.join("api/token/refresh/"), json={"refresh": self.api_key}
        )
        if response.status_code == httpx2.codes.UNAUTHORIZED:
            return
        try:
            self.authorization = f"Bearer {response.raise_for_status().json()['access']}"
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{response.url} returned no access token. Check --label-studio.") from error

    async def _download(self, url: httpx2.URL) -> bytes | None:
        """Return the content at `url`, or None if the credentials are rejected."""
        if self.authorization is None:
            return None
        request = self.http.build_request("GET", url, headers={"Authorization": self.authorization})
        async with aclosing(await self.http.send(request, stream=True, follow_redirects=True)) as response:
            if response.status_code == httpx2.codes.UNAUTHORIZED:
                return None
            if not response.is_success:
                raise UserError(f"Label Studio answered {response.status_code} {response.reason_phrase}.")
            content = bytearray()
            async for chunk in response.aiter_bytes():
                content += chunk
                if len(content) > MAX_IMAGE_BYTES:
                    raise UserError(f"The image file exceeds {MAX_IMAGE_BYTES // 2**20} MiB.")
        return bytes(content)


def _parse_base_url(url: str) -> httpx2.URL:
    message = "--label-studio takes an address such as http://localhost:8080, without credentials or a query."
    try:
        parsed = httpx2.URL(url.rstrip("/") + "/")
    except httpx2.InvalidURL as error:
        raise UserError(message) from error
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.userinfo or parsed.query:
        raise UserError(message)
    return parsed
