"""What `hookloop replay` prints about where a batch failed."""

import linecache
import traceback
from collections.abc import Iterable

from hookloop import Run
from hookloop.kit import printable
from hookloop_debug._data import field_name
from hookloop_debug._step_runner import Failure
from hookloop_debug._text import error_summary, join_first
from hookloop_debug._tracer import NonFiniteTracer, Origin, Place, users_lines


def print_lines(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", flush=True)


def explain_failure(run: Run, tracer: NonFiniteTracer, failure: Failure) -> Place:
    """Prints where the error or the first non-finite value arose, and returns that place."""
    if error := failure.error:
        place = tracer.place_of(error, failure.phase)
        print_lines(f"  {error_summary(error)}", f"  It was raised {_where(run, place)}.")
        _show_lines(users_lines(traceback.walk_tb(error.__traceback__))[-3:] or [place.line])
        return place
    origin = tracer.origin_of(failure.tensors)
    if failure.phase == "forward":
        print_lines(f"  The loss is {failure.tensors['loss'].item()}.")
    elif failure.tensors:
        names = join_first(list(failure.tensors))
        print_lines(f"  The loss is finite, but not the gradient of {names}.")
    else:
        peaks = {
            name: p.grad.to_dense().abs().max().item()
            for name, p in run.model.named_parameters()
            if p.grad is not None and p.numel()
        }
        name = max(peaks, key=peaks.__getitem__)
        print_lines(
            f"  Each gradient is finite, but their norm overflows: {name} has {peaks[name]:.3g}."
        )
        return Place("backward", name.rpartition(".")[0], name)
    if origin is None:
        print_lines("  No operation of PyTorch's made the value.")
        return Place(failure.phase, None, "")
    _show_origin(run, origin)
    return origin.place


def _show_origin(run: Run, origin: Origin) -> None:
    place, count = origin.place, origin.count
    if place.phase in ("batch", "weights"):
        print_lines(f"  The first non-finite value was {_where(run, place)} before the step began.")
    else:
        print_lines(f"  The first non-finite value was made {_where(run, place)}.")
    _show_lines([place.line])
    if origin.shape:
        more = f", and {count - 1} more," if count > 1 else ""
        print_lines(
            f"  It is {origin.value} at {origin.position}{more} in a tensor of {origin.shape}."
        )
    if origin.mask:
        print_lines(
            f"  Its input has a mask of -inf, which arose {_where(run, origin.mask.place)}."
        )
        _show_lines([origin.mask.place.line])


def _where(run: Run, place: Place) -> str:
    if place.phase == "batch":
        field = "" if place.what == "batch" else f", in its field {field_name(place.what)},"
        return f"in the batch{field}"
    if place.phase == "weights":
        return f"in the weights, in {place.what},"
    by = f", by {place.what}" if place.what else ""
    if place.module is None:
        return f"in the {place.phase} pass, outside the model's modules{by}"
    cls = type(run.model.get_submodule(place.module)).__name__
    return f"in the {place.phase} pass of {place.module or 'the model'} ({cls}){by}"


def _show_lines(places: Iterable[str | None]) -> None:
    for place in filter(None, places):
        file, _, number = place.rpartition(":")
        print_lines(f"    {place}: {linecache.getline(file, int(number)).strip()}")
