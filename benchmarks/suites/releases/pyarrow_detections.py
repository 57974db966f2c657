"""Packs a batch of detections into an Arrow table and keeps the confident frames.

Converting dicts to a struct array never releases the list of items that it takes from the first
dict.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

SOURCE = "https://github.com/apache/arrow/pull/40412"
LEAKS = "pyarrow==15.0.0"
FIXED = "pyarrow==16.1.0"
NEEDS = ["numpy==1.26.4", "pandas==2.2.3"]


def build():
    rng = np.random.default_rng(0)

    def step():
        boxes, scores = rng.random((8, 100, 4)).tolist(), rng.random(8)
        found = [{"image": f"frame-{i}", "boxes": rows} for i, rows in enumerate(boxes)]
        confidence = pa.array(scores)
        table = pa.table({"detection": pa.array(found), "score": confidence})  # culprit
        kept = table.filter(pc.greater(table["score"], 0.5))
        return kept.num_rows, pc.mean(kept["score"]).as_py()

    return step
