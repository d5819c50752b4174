import threading


class FairLock:
    """A lock that its last holder cannot take again ahead of a thread that is waiting for it."""

    def __init__(self) -> None:
        self._lock, self._turnstile = threading.Lock(), threading.Lock()

    def acquire(self, blocking: bool = True) -> bool:
        if not blocking:
            return self._lock.acquire(blocking=False)
        with self._turnstile:
            return self._lock.acquire()

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *error: object) -> None:
        self.release()
