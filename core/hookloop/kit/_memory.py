"""Tells an allocator's failure from other errors."""

import re

# Only CUDA's caching allocator has an exception class. Others are known by their messages.
_WORDS = re.compile(r"DefaultCPUAllocator|out of memory|_ALLOC_FAILED|std::bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error`, or the error that it was raised from, says that memory has run out."""
    return any(
        isinstance(each, MemoryError)
        or type(each).__name__ == "OutOfMemoryError"  # torch's, which this module does not import
        or (isinstance(each, RuntimeError) and _WORDS.search(str(each)))
        for each in (error, error.__cause__)
    )
