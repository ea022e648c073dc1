"""The race checker and the other checks that watch a run."""
