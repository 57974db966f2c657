"""Says whether a search has turned on tracemalloc or memray, which would slow an inventory."""

from ...support.activity import Activity

_recording = Activity()
in_place, are_in_place = _recording.block, _recording.is_under_way
