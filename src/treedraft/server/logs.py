import logging

_QUIET_SECONDS = 10


def log_to_stderr() -> None:
    """For both processes. A program that has set up logging itself keeps its handlers."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for name in ("treedraft", "uvicorn.access"):
        logging.getLogger(name).setLevel(logging.INFO)
    logging.getLogger("treedraft.progress").addFilter(_Seldom())


class _Seldom(logging.Filter):
    """Progress is made for a spinner, and would fill hundreds of lines."""

    _latest = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if is_due := record.created - self._latest >= _QUIET_SECONDS:
            self._latest = record.created
        return is_due
