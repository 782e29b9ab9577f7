"""Finishing or failing a job when its process exits, or when a thread that used it raises."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable

from . import _native
from ._errors import Error
from ._job import Job, is_successful_exit


class ExitHandler:
    """Ends the job that `connect` returned, unless the program has ended it."""

    def __init__(self, job: Job) -> None:
        self._job, self._pid = job, os.getpid()
        self._finalizer: multiprocessing.util.Finalize | None = None
        if multiprocessing.parent_process() is not None and multiprocessing.get_start_method(True) != "spawn":
            # This process ends with `os._exit`, which calls no native handler. The lowest priority runs last.
            self._finalizer = multiprocessing.util.Finalize(None, self._end_in_child, exitpriority=-sys.maxsize)
        else:
            # Handlers run in reverse order, so those registered later can still use the job.
            atexit.register(self._end_at_exit)

    def unregister(self) -> None:
        atexit.unregister(self._end_at_exit)
        if self._finalizer is not None:
            self._finalizer.cancel()

    def _end_at_exit(self) -> None:
        if self._job._has_ended or self._pid != os.getpid():
            return
        is_interactive = hasattr(sys, "ps1")
        uncaught_exception = None if is_interactive else getattr(sys, "last_value", None)
        if uncaught_exception is not None or not self._job._native.end_with_exit_status():
            self._end_without_status(uncaught_exception)

    def _end_in_child(self) -> None:
        # Before Python 3.12.4, finalizers run while the target's exception propagates and before threads are joined.
        exception = sys.exc_info()[1]
        if is_successful_exit(exception):
            exception = None
            threading._shutdown()  # type: ignore[attr-defined]
        if not self._job._has_ended:
            self._end_without_status(exception)

    def _end_without_status(self, uncaught_exception: BaseException | None) -> None:
        try:
            if uncaught_exception is None:
                self._job._native.finish_provisionally()
            else:
                self._job.fail(repr(uncaught_exception))
        except (Error, KeyboardInterrupt):
            # An exit handler has no other way to change the exit status.
            traceback.print_exc()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)


class _ThreadHook:
    """A `threading.excepthook` that calls `previous_hook`, and fails the jobs that the failed thread has used."""

    def __init__(self, previous_hook: Callable[[threading.ExceptHookArgs], object]) -> None:
        self._previous_hook = previous_hook

    def __call__(self, arguments: threading.ExceptHookArgs) -> None:
        try:
            self._previous_hook(arguments)
        finally:
            if not is_successful_exit(arguments.exc_value):
                _native.fail_thread_jobs(f"{arguments.exc_value!r} in thread {threading.current_thread().name}")


def install_thread_hook() -> None:
    """Wraps `threading.excepthook`. The extension calls this when a thread first uses a job."""
    if not isinstance(threading.excepthook, _ThreadHook):
        threading.excepthook = _ThreadHook(threading.excepthook)
