"""Turns the relative dates of three scraped posts into age features.

Each distinct settings value gets its own entry in a registry and in class-level caches, and none is
evicted.
"""

import json
from datetime import datetime, timedelta

import dateparser
import numpy as np

SOURCE = "https://github.com/scrapinghub/dateparser/issues/985"
LEAKS = "dateparser==1.1.6"
FIXED = None
NEEDS = []


def build():
    rng = np.random.default_rng(0)
    start = datetime(2024, 1, 1)

    def step():
        rows = []
        for hours in rng.integers(2, 20, 3):
            crawled = start + timedelta(seconds=float(rng.uniform(0, 3e7)))
            post = json.loads(
                json.dumps({"posted": f"{hours} hours ago", "likes": rng.random(16).tolist()})
            )
            posted = dateparser.parse(
                post["posted"], languages=["en"], settings={"RELATIVE_BASE": crawled}
            )  # culprit
            rows.append(np.append(post["likes"], (crawled - posted).total_seconds()))
        return float(np.log1p(np.stack(rows)).sum())

    return step
