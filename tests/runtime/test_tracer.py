import json
import threading
import time

import pytest

from megatron_lite import PerformanceTracer


def test_seconds_are_summed_by_name_and_taken_once():
    tracer = PerformanceTracer()
    for _ in range(2):
        with tracer.span("data"):
            time.sleep(0.01)
    with pytest.raises(KeyError), tracer.span("forward"):
        raise KeyError
    seconds = tracer.take_seconds()
    assert seconds.keys() == {"data", "forward"} and seconds["data"] >= 0.02
    assert tracer.take_seconds() == {}


def test_the_trace_holds_nested_spans_and_named_threads(tmp_path):
    def save():
        with tracer.span('check"point'):
            pass

    began = time.time()
    with PerformanceTracer(tmp_path, 3) as tracer:
        with tracer.span("step"), tracer.span("forward"):
            pass
        thread = threading.Thread(target=save, name="writer")
        thread.start()
        thread.join()
    events = json.loads((tmp_path / "rank3.trace.json").read_text())
    inner, outer, saving = (event for event in events if event["ph"] == "X")
    assert [inner["name"], outer["name"], saving["name"]] == ["forward", "step", 'check"point']
    assert outer["ts"] <= inner["ts"] <= inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]
    assert began - 1 < outer["ts"] / 1e6 < time.time() + 1
    assert saving["tid"] != outer["tid"] and {event["pid"] for event in events} == {3}
    assert {"rank 3", "writer"} <= {event["args"]["name"] for event in events if "args" in event}


def test_a_killed_launchs_trace_is_complete_and_the_next_leaves_it_alone(tmp_path):
    with PerformanceTracer(tmp_path) as first:
        with first.span("data"):
            pass
        with PerformanceTracer(tmp_path):
            so_far = (tmp_path / "rank0.trace.json").read_text()
    assert json.loads(so_far + "]")[-1]["name"] == "data"
    assert (tmp_path / "rank0.launch2.trace.json").exists()
