import psleak
from steps import record, shared_step, timed


class TestTen(psleak.MemoryLeakTestCase):
    def check(self):
        # 2 MB over 400 calls is a budget of 5 MB per 1,000.
        settings = {"warmup_times": 400, "times": 400, "tolerance": 2 * 10**6}
        step = shared_step()
        record("call", timed(self.execute, lambda: step() and None, **settings))


for turn in range(10):
    setattr(TestTen, f"test_{turn}", TestTen.check)
