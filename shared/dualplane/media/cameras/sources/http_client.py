"""Makes a camera's HTTP requests: with its login, and to no other host."""

import socket
import ssl

import httpx

from dualplane.media.cameras import capture
from dualplane.media.cameras.capture import CameraFault
from dualplane.schemas.site.cameras import SourceOptions

RETRY_FOR_S = 4.0
_MOST_REQUESTS = 5


class CameraBusy(CameraFault):
    """A refusal that may pass by itself."""


PASSING_ERRORS = (CameraBusy, httpx.NetworkError, httpx.RemoteProtocolError)


class CameraClient(httpx.Client):
    """The connections to one camera."""

    def __init__(self, options: SourceOptions) -> None:
        self.source = httpx.URL(options.url)
        self._options = options
        # The CA certificates take a megabyte in each reader, so they are loaded only where they are used.
        verify = ssl.create_default_context() if options.verify_tls and self.source.scheme == "https" else False
        timeout = httpx.Timeout(capture.ANSWER_S, connect=capture.CONNECT_S)
        super().__init__(verify=verify, timeout=timeout, trust_env=False)

    def open(self, url: httpx.URL, headers: dict[str, str] | None = None) -> httpx.Response:
        """The caller reads the reply, and closes it."""
        options = self._options
        for _ in range(_MOST_REQUESTS):
            reply = self.send(self.build_request("GET", url, headers=headers), stream=True)
            if reply.is_success:
                return reply
            reply.close()
            if reply.next_request is not None:
                url = _redirected(url, reply.next_request.url)
            elif reply.status_code == 401 and self.auth is None and (options.username or options.password):
                # Asked first, so that a camera that takes a digest never sees the password in the clear.
                digest = any(each.lower().startswith("digest") for each in reply.headers.get_list("www-authenticate"))
                self.auth = (httpx.DigestAuth if digest else httpx.BasicAuth)(
                    options.username or "", str(options.password or "")
                )
            else:
                raise _refusal(reply, options)
        raise CameraFault("unreachable", "the camera redirects in a circle; check the URL")


def _refusal(reply: httpx.Response, options: SourceOptions) -> CameraFault:
    if reply.status_code in (401, 403):
        return capture.login_refused(options)
    if reply.status_code == 404:
        return capture.no_such_path()
    if reply.is_server_error or reply.status_code == 429:
        return CameraBusy("unreachable", f"the camera answers with HTTP {reply.status_code}; lower fps, or restart it")
    return CameraFault("unreachable", f"the camera answered with HTTP {reply.status_code}; check the URL")


def _redirected(url: httpx.URL, target: httpx.URL) -> httpx.URL:
    if (target.scheme, target.host) != (url.scheme, url.host):
        raise CameraFault("unreachable", "the camera redirects to another host or scheme; give that URL instead")
    return target


def explain_http(error: httpx.HTTPError) -> CameraFault:
    if isinstance(error, httpx.ConnectTimeout):
        return capture.no_connection("nothing answers")
    if isinstance(error, httpx.TimeoutException):
        return capture.fell_silent()
    if not isinstance(error, httpx.ConnectError):
        return capture.hung_up()
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return CameraFault("unreachable", capture.UNTRUSTED)
    if isinstance(cause, ssl.SSLError):
        return CameraFault("unreachable", "TLS failed; check the port, or use http://")
    if isinstance(cause, socket.gaierror):
        return capture.no_connection("its name is unknown")
    return capture.no_connection(((cause and cause.strerror) or "no reason given").lower())
