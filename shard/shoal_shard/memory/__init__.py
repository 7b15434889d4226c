"""Whether a launch fits: the plan that is made before loading."""
