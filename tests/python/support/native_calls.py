"""Counts the calls that Python makes of the extension's engine."""

from halfstep import _native


def calls_of_a_step(monkeypatch, opt, loss):
    """The names of the outermost calls in the third step. The first steps set things up."""
    calls, depth = [], 0

    def counting(name, method):
        def call(*arguments, **keywords):
            nonlocal depth
            if depth == 0:
                calls.append(name)
            depth += 1
            try:
                return method(*arguments, **keywords)
            finally:
                depth -= 1

        return call

    for name, method in list(vars(_native.Engine).items()):
        if callable(method) and not name.startswith("__"):
            monkeypatch.setattr(_native.Engine, name, counting(name, method))
    for _ in range(3):
        opt.zero_grad()
        opt.backward(loss())
        calls.clear()
        opt.step()
    return calls
