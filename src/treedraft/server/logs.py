import logging


def log_to_stderr() -> None:
    """For both processes. A program that has set up logging itself keeps its handlers."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for name in ("treedraft", "uvicorn.access"):
        logging.getLogger(name).setLevel(logging.INFO)
    logging.getLogger("treedraft.progress").setLevel(logging.WARNING)  # made for a spinner: hundreds of lines
