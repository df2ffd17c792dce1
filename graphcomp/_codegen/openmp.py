"""Let Inductor's C++ kernels raise. An exception that leaves an OpenMP loop would end the process.

So the thread catches it, the remaining iterations are skipped, and it is rethrown when the threads join.
"""

import re

_THROWS = re.compile(r"\bTORCH_CHECK\(|\bthrow\b")
_WORK = re.compile(r" *#pragma omp (?:(parallel)\b.*|single|for(?: collapse\((\d+)\))?)")

_DECLARE = "{ std::exception_ptr failure; std::atomic<bool> has_failed{false};\n"
_TRY = "if (!has_failed.load(std::memory_order_relaxed)) try {"
_CATCH = "} catch (...) { if (!has_failed.exchange(true)) failure = std::current_exception(); }"
_RETHROW = "if (failure) std::rethrow_exception(failure); }"


def raising(source: str) -> str:
    """The source of a kernel whose failed checks, such as those of indices, reach its caller."""
    if not _THROWS.search(source):
        return source
    lines = source.split("\n")
    edited = list(lines)
    for place, line in enumerate(lines):
        if not (work := _WORK.fullmatch(line)):
            continue
        # Nothing may come between collapsed loops, so the body is that of the innermost.
        is_region, depth = work[1], int(work[2] or 1)
        first = [at for at in range(place, len(lines)) if lines[at].strip() == "{"][depth - 1]
        last = lines.index(lines[first].replace("{", "}"), first)
        if is_region:
            edited[place], edited[last] = _DECLARE + line, lines[last] + _RETHROW
        else:
            edited[first], edited[last] = lines[first] + _TRY, _CATCH + lines[last]
    return "\n".join(edited)
