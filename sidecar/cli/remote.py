"""Reading from a running server's HTTP port."""

import json
import ssl
import urllib.error
import urllib.request
from http.client import HTTPException
from pathlib import Path

from sidecar.errors import BaselineError, OptionError
from sidecar.health.baseline import MAX_BYTES, Baseline
from sidecar.records import Finding

_TIMEOUT_SECONDS = 30


class Remote:
    def __init__(self, url: str, ca: Path | None, client_cert: Path | None, client_key: Path | None) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/baseline")
        if not self._url.lower().startswith(("http://", "https://")):
            raise OptionError(f"--from must be an http or https URL, such as http://127.0.0.1:8000, not {url}")
        if "@" in self._url.split("/")[2]:
            raise OptionError("--from cannot carry a user name or a password; use --client-cert")
        try:
            self._tls = ssl.create_default_context(cafile=ca)
            if client_cert:
                self._tls.load_cert_chain(client_cert, client_key)
        except OSError as error:
            raise OptionError(f"cannot use the TLS files: {error.strerror}") from error

    def baseline(self) -> Baseline:
        return Baseline.from_bytes(self._get("/baseline"), f"the answer from {self._url}")

    def findings(self) -> list[Finding]:
        try:
            found = json.loads(self._get("/report"))["findings"]
            return [Finding(each["kind"], each["severity"], each["layer"], each["message"]) for each in found]
        except (ValueError, KeyError, TypeError) as error:
            raise BaselineError(f"{self._url}/report is not a report") from error

    def _get(self, path: str) -> bytes:
        url = self._url + path
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS, context=self._tls) as response:
                return response.read(MAX_BYTES)
        except urllib.error.HTTPError as error:
            raise BaselineError(f"{url} answered {error.code}: {_reason(error)}") from error
        except urllib.error.URLError as error:
            raise BaselineError(f"cannot reach {url}: {error.reason}") from error
        except (OSError, HTTPException, ValueError) as error:
            raise BaselineError(f"no HTTP answer from {url} ({type(error).__name__}); is it the HTTP port?") from error


def _reason(error: urllib.error.HTTPError) -> str:
    """The server explains a refusal in the protocol's form, {"error": ...}."""
    try:
        return str(json.loads(error.read(4096))["error"])
    except (OSError, HTTPException, ValueError, KeyError, TypeError):
        return error.reason
