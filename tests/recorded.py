"""The packaged recordings. Worker processes import this too, so it stays light."""

from fe_tuner.batch.replay import Replay

REPLAY = Replay()
GRAPHS = {recording["name"]: graph for graph, recording in REPLAY.recordings.items()}
GRAPH = GRAPHS["resnet_3x3"]
