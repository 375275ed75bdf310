"""Runs the join and detect stages live, for `watch` and for the Faust agents of `worker`."""
