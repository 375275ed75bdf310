"""The Faust agents that carry the stages over Kafka. Nothing else imports Faust."""
