"""Taking up a renewed TLS certificate without a restart."""

import ssl
from pathlib import Path

from serving.config import TlsSettings
from serving.errors import log
from serving.faults import Fault


class Certificates:
    """The files from which a server's TLS context was loaded."""

    def __init__(self, settings: TlsSettings, context: ssl.SSLContext) -> None:
        self._settings, self._context = settings, context
        self._loaded, self._fault = self._changed_ns(), Fault("The TLS files can be loaded again.")

    def renew(self) -> None:
        """Load the files if they have changed. Until they are whole and match, the old certificate serves."""
        settings = self._settings
        try:
            if (changed_ns := self._changed_ns()) != self._loaded:
                # A failed load spoils a context, so a spare one goes first.
                for context in (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self._context):
                    context.load_cert_chain(settings.certfile, settings.keyfile, password="")
                    if settings.ca_certs:
                        context.load_verify_locations(settings.ca_certs)
                self._loaded = changed_ns
                log.info("Loaded the renewed TLS certificate.")
            self._fault.end()
        except OSError as error:
            self._fault.begin(f"The changed TLS files cannot be loaded, so the old certificate still serves: {error}.")

    def _changed_ns(self) -> list[int]:
        names = self._settings.certfile, self._settings.keyfile, self._settings.ca_certs
        return [Path(name).stat().st_ctime_ns for name in names if name]
