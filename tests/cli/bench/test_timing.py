from types import SimpleNamespace

from isolayer.cli.bench import timing


def test_contenders_take_turns_and_a_first_call_is_left_out(monkeypatch):
    clock, order = [0], []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def run(name, seconds):
        clock[0] += seconds if name in order else 1000
        order.append(name)

    times = timing.milliseconds_for({"a": lambda: run("a", 1), "b": lambda: run("b", 3)}, 48)
    assert times == {"a": [1000] * 6, "b": [3000] * 6}
    assert "".join(order).startswith("aabb" + "aabb" + "bbaa" + "aabb")


def test_the_spread_is_half_the_interquartile_range():
    assert timing.with_spread([1, 2, 3, 4, 5, 6, 700], 1) == "4.0 ±2.0"
