"""The Faust agents that carry the join and detect stages, on Kafka or within one process."""
