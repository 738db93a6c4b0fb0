"""Running a job in a forked process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def isolated(job, *arguments):
    """In a process of its own, no job inherits another's threads or heap, or dies of its crash."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(job, *arguments).result()
