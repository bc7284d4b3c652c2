"""The autotuner behind `lorakeet tune`: times launch configs on this GPU."""
