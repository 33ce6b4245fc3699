"""Taking up renewed TLS files without a restart."""

import ssl
from pathlib import Path

from serving.config import TlsSettings
from serving.errors import log
from serving.faults import Fault


class Certificates:
    """Gives each new connection the newest TLS files that could be loaded.

    A context forgets no authority, and a failed load spoils it, so each load makes a new one.
    """

    def __init__(self, settings: TlsSettings, listening: ssl.SSLContext) -> None:
        self._settings, self._context = settings, listening
        self._loaded_ns, self._fault = self._changed_ns(), Fault("The TLS files can be loaded again.")
        listening.sni_callback = lambda connection, *_: setattr(connection, "context", self._context)

    def renew(self) -> None:
        """Load the files if they have changed."""
        try:
            if (changed_ns := self._changed_ns()) != self._loaded_ns:
                self._context, self._loaded_ns = self._load(), changed_ns
                log.info("Loaded the changed TLS files.")
            self._fault.end()
        except OSError as error:
            self._fault.begin(f"The changed TLS files cannot be loaded, so the old certificate still serves: {error}.")

    def _load(self) -> ssl.SSLContext:
        settings, context = self._settings, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.certfile, settings.keyfile, password="")  # or OpenSSL would prompt for one
        context.verify_mode = ssl.VerifyMode(settings.cert_reqs)
        if settings.ca_certs:
            context.load_verify_locations(settings.ca_certs)
        if settings.ciphers:
            context.set_ciphers(settings.ciphers)
        return context

    def _changed_ns(self) -> list[int]:
        names = self._settings.certfile, self._settings.keyfile, self._settings.ca_certs
        return [Path(name).stat().st_ctime_ns for name in names if name]
